"""Chooses settings for ranks that are not at hand, from predictions alone."""

import itertools

from .isolation import OUT_OF_MEMORY, Failure
from .memory_plans import MemoryPlans
from .results import FITS, TOO_LARGE, Row, Tuning


def choose_from_predictions(plans: MemoryPlans, result: Tuning, allow_precision: bool) -> None:
    """Choose the starting config if it fits, or else the first plan that does."""
    for changes in itertools.chain([{}], *plans.ways_to_fit(allow_precision)):
        if result.has_tried(changes):
            continue
        result.rows.append(row := Row(changes))
        if isinstance(peak := plans.peaks.predict(changes), Failure):
            if not changes and peak.outcome != OUT_OF_MEMORY:
                raise peak.of_starting_config()
            row.outcome, row.cause = peak.outcome, peak.cause
            continue
        row.predicted_bytes, row.outcome = peak, FITS if peak <= plans.memory_limit else TOO_LARGE
        if row.outcome == FITS:
            result.chosen = row
            return
