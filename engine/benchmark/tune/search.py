"""The search: first for settings that fit, and then for faster ones, one change at a time."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from engine.benchmark.memory.dry_run import with_overrides

from .candidates import Candidate, Runner
from .isolation import OUT_OF_MEMORY, Failure
from .memory_plans import ACCUMULATION
from .peaks import Changes
from .results import ALTERS, FASTER, FITS, NO_GAIN, SLOWER, TOO_LARGE, UNFINISHED, Row, Tuning
from .rounds import Speedup, time_in_turns, time_rounds
from .switches import Best, switches
from .time_limit import OutOfTime


class Search:
    """Fills in `result` by measurement.

    The reference is the job whose update every candidate must make, and which speeds are relative
    to. It has the starting config, unless that cannot run here, or only other results can fit.
    """

    def __init__(self, runner: Runner, result: Tuning, allow_precision: bool) -> None:
        self._runner, self._result, self._allow_precision = runner, result, allow_precision
        self._plans, self._limit, self._rounds = runner.plans, runner.limit, runner.options.rounds
        self._reference: Candidate | None = None
        self._kept: list[Candidate] = []  # the first that fits, and then each faster one

    @property
    def _best(self) -> Candidate | None:
        return self._kept[-1] if self._kept else None

    def run(self) -> None:
        """Search until nothing is left to try. At the time limit, keep what is known."""
        result = self._result
        try:
            self._start_reference({})
            self._find_settings_that_fit()
            self._find_faster_settings()
        except OutOfTime:
            result.is_cut_short = True
        self._limit.reserved = 0
        with suppress(OutOfTime):
            self._drop_failed()
            self._confirm()
            self._drop_failed()
        if self._best:
            result.chosen = self._best.row
        elif (start := result.rows[0]).outcome == UNFINISHED:
            result.chosen = start if start.peak_bytes <= result.memory_limit else None

    @contextmanager
    def _row(self, changes: Changes) -> Iterator[Row]:
        """A failure in the block is the row's outcome."""
        self._result.rows.append(row := Row(changes))
        try:
            yield row
        except Failure as failure:
            if not changes and failure.outcome not in (TOO_LARGE, OUT_OF_MEMORY):
                raise failure.of_starting_config() from None
            row.outcome, row.cause = failure.outcome, failure.cause

    def _start_reference(self, changes: Changes) -> None:
        with self._row(changes) as row:
            self._reference = self._runner.start_reference(row)
            self._result.set_reference(row)
            row.outcome = FITS if self._runner.fits(row) else TOO_LARGE
            self._kept = [self._reference] if row.outcome == FITS else []

    def _find_settings_that_fit(self) -> None:
        for group in () if self._best else self._plans.ways_to_fit(self._allow_precision):
            for plan in group:
                if self._plans.fits(plan):
                    self._require_reference_for(plan)
                self._try(plan)
                if self._best and self._plans.effect_on_results(plan):
                    break
            if self._best:
                return

    def _require_reference_for(self, plan: Changes) -> None:
        """If the starting config's update is not to be had, use the nearest one that is."""
        if self._plans.effect_on_results(plan):
            self._reference = None
        for changes in ({key: plan[key] for key in plan.keys() & {ACCUMULATION}}, plan):
            if not (self._reference or self._result.has_tried(changes)):
                self._start_reference(changes)

    def _find_faster_settings(self) -> None:
        for switch in switches(self._allow_precision):
            if not self._best:
                return
            base = (source := self._best.row).changes
            best = Best(base, with_overrides(self._plans.cfg, base), self._best.trial, self._plans)
            for changes in switch(best):
                if source.outcome in (FITS, FASTER):
                    self._try(self._plans.trimmed(base | changes))

    def _try(self, changes: Changes) -> None:
        if self._result.has_tried(changes):
            return
        with self._row(changes) as row:
            self._limit.check()
            if self._best and (
                effect := self._plans.effect_on_results(changes, self._best.row.changes)
            ):
                raise Failure(ALTERS, effect)
            candidate = self._runner.start(row, self._best)
            try:
                self._time(candidate)
            finally:
                if candidate is not self._best:
                    candidate.trial.stop()
        self._drop_failed()

    def _drop_failed(self) -> None:
        """Go back to earlier settings if the best have failed in a later turn."""
        while (best := self._best) and best is not self._reference and best.trial.failure:
            failure = best.trial.failure
            self._kept.pop()
            best.row.outcome, best.row.cause = failure.outcome, failure.cause
            if len(self._kept) > 1:  # its job was stopped when it was overtaken
                try:
                    self._kept[-1] = self._runner.start(self._kept[-1].row, None)
                except Failure as again:
                    self._kept[-1].trial.failure = again

    def _time(self, candidate: Candidate) -> None:
        row, best, reference = candidate.row, self._best, self._reference
        assert reference  # without one, the runner starts no candidate
        if best:
            speedup = time_in_turns(best.trial, candidate.trial, self._rounds)
            row.speed = speedup.times(best.row.speed or Speedup())
            row.outcome = FASTER if speedup.is_gain else SLOWER if speedup.is_loss else NO_GAIN
        else:
            row.speed = time_rounds(reference.trial, candidate.trial, self._rounds)
            row.outcome = FITS
            reference.trial.stop()  # it does not fit, so only its update is of further use
        if row.outcome in (FASTER, FITS):
            for overtaken in self._kept[1:]:
                overtaken.trial.stop()
            self._kept.append(candidate)
        if row.outcome == FASTER:
            turns = candidate.trial.turn_seconds + self._kept[0].trial.turn_seconds
            self._limit.reserved = min(2 * self._rounds * turns, self._limit.remaining / 2)

    def _confirm(self) -> None:
        """Time the choice in new rounds, since the best of many noisy timings is too good."""
        while len(self._kept) > 1:
            first, best = self._kept[0], self._kept[-1]
            if not (first.trial.is_running and best.trial.is_running):
                return
            self._limit.show("confirming the result")
            try:
                speedup = time_in_turns(first.trial, best.trial, self._rounds)
            except Failure:
                self._drop_failed()
                continue
            best.row.speed = speedup.times(first.row.speed or Speedup())
            if not speedup.is_gain:
                best.row.outcome, best.row.cause = NO_GAIN, "Its gain did not hold in new rounds."
                del self._kept[1:]
            self._result.is_confirmed = True
            return
