"""Times two jobs in turns, until it is clear whether the second is faster."""

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from .isolation import Failure
from .trial import Trial

SMALLEST_GAIN = 1.02  # less is not worth a changed setting
_CLEARLY_SLOWER = 0.9
_MOST_ROUNDS = 3  # times the fewest


class Speedup(NamedTuple):
    """A ratio of speeds, and half the width of the 95% interval of its logarithm."""

    ratio: float = 1.0
    noise: float = 0.0

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Speedup":
        """Summarize the ratios of two or more rounds."""
        logs, count = [math.log(ratio) for ratio in ratios], len(ratios)
        student_t = 1.96 + 2.4 / (count - 1) + 4 / (count - 1) ** 2  # within 4% from 3 rounds on
        error = statistics.stdev(logs) / math.sqrt(count)
        return cls(math.exp(statistics.fmean(logs)), student_t * error)

    @property
    def is_gain(self) -> bool:
        return self.ratio >= SMALLEST_GAIN and math.log(self.ratio) > self.noise

    @property
    def is_loss(self) -> bool:
        return -math.log(self.ratio) > self.noise or self.ratio < _CLEARLY_SLOWER

    def times(self, other: "Speedup") -> "Speedup":
        return Speedup(self.ratio * other.ratio, math.hypot(self.noise, other.noise))

    def __str__(self) -> str:
        low, high = (self.ratio * math.exp(sign * self.noise) for sign in (-1, 1))
        return f"{self.ratio:.2f}" + (f" ({low:.2f} to {high:.2f})" if self.noise else "")


def is_decided(ratios: Sequence[float], fewest: int) -> bool:
    """Return whether more rounds are of no use. A gain needs the `fewest`, and a loss fewer."""
    if len(ratios) < 3:
        return len(ratios) == 2 and max(ratios) < _CLEARLY_SLOWER
    speedup = Speedup.of(ratios)
    is_unpromising = speedup.ratio * math.exp(speedup.noise / 3) < SMALLEST_GAIN
    is_proven = speedup.is_gain and len(ratios) >= fewest
    return is_unpromising or is_proven or len(ratios) >= _MOST_ROUNDS * fewest


def time_in_turns(baseline: Trial, candidate: Trial, fewest: int) -> Speedup:
    """Return how much sooner `candidate` would finish the run. Raises its `Failure`."""
    ratios: list[float] = []
    while not is_decided(ratios, fewest):
        ratios.append(_time_round(baseline, candidate, len(ratios)))
    return Speedup.of(ratios)


def time_rounds(baseline: Trial, candidate: Trial, rounds: int) -> Speedup:
    """Like `time_in_turns`, but with a fixed number of rounds."""
    return Speedup.of([_time_round(baseline, candidate, index) for index in range(max(rounds, 2))])


def _time_round(baseline: Trial, candidate: Trial, index: int) -> float:
    """Give each a turn, in alternating order, and return the ratio of their runs' times."""
    if index % 2:
        ours, theirs = candidate.take_turn(), _turn_or_earlier_one(baseline, index)
    else:
        theirs, ours = _turn_or_earlier_one(baseline, index), candidate.take_turn()
    return run_seconds(baseline, theirs) / run_seconds(candidate, ours)


def run_seconds(trial: Trial, step_seconds: float) -> float:
    """Return the time of the config's whole run, without evaluation and saves."""
    return trial.compile_seconds + max(trial.first.iterations, 1) * step_seconds


def _turn_or_earlier_one(trial: Trial, index: int) -> float:
    if trial.is_running:
        with suppress(Failure):  # the search finds it in the trial
            return trial.take_turn()
    return trial.turns[-1 - index % len(trial.turns)].seconds
