"""Runs candidates: drops those that do not fit, checks the others' updates, and times them."""

import math
from contextlib import suppress
from dataclasses import dataclass

import psutil
import torch

from engine.benchmark.memory.dry_run import with_overrides
from engine.benchmark.timing import TimingOptions
from engine.config import CfgNode
from engine.launcher.placement import Placement

from .isolation import CRASHED, HUNG, OUT_OF_MEMORY, REFUSED, Failure
from .memory_plans import BFLOAT16, MemoryPlans
from .peaks import OTHER_BATCH, Changes
from .results import DIFFERS, SLOWER, TOO_LARGE, Row, describe
from .rounds import run_seconds
from .switches import TF32
from .time_limit import TimeLimit
from .trial import FirstSteps, Trial
from .updates import Update, compare, rounding_of

_USABLE_SHARE = 0.9  # of a device; the rest is for contexts, workspaces and fragmentation
_SHARE_FOR_TURNS = 0.8  # of the usable memory, if several jobs are to stay in it


def usable_memory(device: str, ranks_per_machine: int) -> int:
    """Return the bytes that the tensors of one rank may take on this machine."""
    if device.startswith("cuda") and torch.cuda.device_count():
        total = torch.cuda.get_device_properties(torch.device(device).index or 0).total_memory
    else:
        total = psutil.virtual_memory().available // ranks_per_machine
    return int(total * _USABLE_SHARE)


@dataclass
class Candidate:
    """A row of the table, and its job."""

    row: Row
    trial: Trial


class Runner:
    """Starts the jobs of a search, and stops earlier ones if their memory is needed.

    Attributes:
        has_timed_apart: a job was stopped while it was still needed for comparison.
    """

    def __init__(
        self,
        plans: MemoryPlans,
        placement: Placement,
        limit: TimeLimit,
        options: TimingOptions,
        allow_precision: bool,
    ) -> None:
        self.plans, self.limit, self.options = plans, limit, options
        self._placement = placement
        lower = [BFLOAT16, TF32] if placement.uses_cuda else [BFLOAT16]
        self._roundings = {rounding_of(self._cfg(each)) for each in lower if allow_precision}
        self.has_timed_apart = False
        self._capacity = usable_memory(plans.cfg.MODEL.DEVICE, placement.ranks)
        self._running: list[Candidate] = []
        self._expected: FirstSteps  # the reference's
        self._perturbed: dict[float, Update] = {}
        self._usual_seconds = math.inf

    def start_reference(self, row: Row) -> Candidate:
        """Start the job whose update later ones must make. It need only fit this machine."""
        self.close()
        self._predict(row, self._capacity, may_refuse=bool(row.changes))
        cfg = self._cfg(row.changes)
        timeout = math.inf if cfg.MODEL.COMPILE.ENABLED else self.limit.timeout(self._usual_seconds)
        own = rounding_of(cfg)
        for rounding in sorted({own, *(each for each in self._roundings if each > own)}):
            trial = Trial(cfg, self._placement, self.limit, timeout, rounding)
            trial.stop()
            self._perturbed[rounding] = trial.first.update
            self._usual_seconds = min(self._usual_seconds, trial.launch_seconds)
        reference = self._start(row, timeout)
        self._expected = reference.trial.first
        self._warm_up(reference)
        return reference

    def fits(self, row: Row) -> bool:
        """Return whether the reference, which is `row`, is within the memory limit too."""
        if (row.predicted_bytes or 0) <= self.plans.memory_limit and self._needs_measuring(row):
            self._measure(row)
        return row.peak_bytes <= self.plans.memory_limit

    def start(self, row: Row, best: Candidate | None) -> Candidate:
        """Start a candidate, and check it. Raises `Failure`.

        Args:
            best: if given, the candidate is given up once it has compiled for all of that run.
        """
        self._predict(row, self.plans.memory_limit, may_refuse=True)
        if self._needs_measuring(row):
            self._measure(row)
            _require_within(row.peak_bytes, self.plans.memory_limit)
        candidate = self._start_in_time(row, best)
        try:
            self._check_update(candidate)
            self._warm_up(candidate)
            _require_within(row.peak_bytes, self.plans.memory_limit)
        except Failure:
            candidate.trial.stop()
            raise
        return candidate

    def close(self) -> None:
        for each in self._running:
            each.trial.stop()

    def _cfg(self, changes: Changes) -> CfgNode:
        return with_overrides(self.plans.cfg, changes)

    def _start_in_time(self, row: Row, best: Candidate | None) -> Candidate:
        if not self._cfg(row.changes).MODEL.COMPILE.ENABLED:
            return self._start(row, self.limit.timeout(self._usual_seconds))
        run = run_seconds(best.trial, best.trial.turns[-1].seconds) if best else math.inf
        timeout = 1.5 * self._usual_seconds + run
        if self.plans.cfg.MODEL.COMPILE.ENABLED:  # then all candidates compile, not just the last
            timeout = min(timeout, self.limit.affordable)
        try:
            return self._start(row, timeout)
        except Failure as failure:
            if failure.outcome != HUNG or timeout < run:
                raise
            cause = f"It was still compiling after the {run:.0f} s that the whole run takes."
            raise Failure(SLOWER, cause) from None

    def _start(self, row: Row, timeout: float) -> Candidate:
        self._make_room(row)
        self.limit.show(describe(row.changes))
        cfg = self._cfg(row.changes)
        self._running.append(Candidate(row, Trial(cfg, self._placement, self.limit, timeout)))
        return self._running[-1]

    def _warm_up(self, candidate: Candidate) -> None:
        row, trial = candidate.row, candidate.trial
        trial.warm_up(self.options.iterations)
        row.compile_seconds = trial.compile_seconds
        row.cuda_bytes = trial.turns[-1].cuda_bytes or None

    def _predict(self, row: Row, limit: int, may_refuse: bool) -> None:
        """If the prediction fails, the job itself shows whether the settings work."""
        self.limit.show(f"predicting {describe(row.changes)}")
        peak = self.plans.peaks.predict(row.changes)
        if not isinstance(peak, Failure):
            row.predicted_bytes = peak
            _require_within(peak, limit)
        elif may_refuse and peak.outcome in (REFUSED, OUT_OF_MEMORY):
            raise peak

    def _needs_measuring(self, row: Row) -> bool:
        """A trial shows only that the first batches fit this machine."""
        limit, start = self.plans.memory_limit, self.plans.peaks.predict({})
        if not row.predicted_bytes:
            return limit < self._capacity / 2
        return max(row.predicted_bytes, start if isinstance(start, int) else 0) > limit / 2

    def _measure(self, row: Row) -> None:
        self._make_room(row)
        timeout = 3 * self.limit.timeout(self._usual_seconds)  # the tracker slows each operator
        try:
            row.measured_bytes = self.plans.peaks.measure(row.changes, self._placement, timeout)
        except Failure as failure:
            if failure.outcome == CRASHED:  # a dry run has other batches, and fewer hooks
                failure.outcome = "failed in the dry run that measures its memory"
            raise

    def _make_room(self, row: Row) -> None:
        """Stop the oldest jobs until `row` fits beside the others."""
        self._running = [each for each in self._running if each.trial.is_running]
        needed = row.peak_bytes or max((each.row.peak_bytes for each in self._running), default=0)
        room = self._capacity * _SHARE_FOR_TURNS - needed
        while self._running and sum(each.row.peak_bytes for each in self._running) > room:
            trial = self._running.pop(0).trial
            with suppress(Failure):  # the search finds it in the trial
                while len(trial.turns) < self.options.rounds:
                    trial.take_turn()
            trial.stop()
            self.has_timed_apart |= not self._running

    def _check_update(self, candidate: Candidate) -> None:
        rounding = rounding_of(self._cfg(candidate.row.changes))
        rounding = min(each for each in self._perturbed if each >= rounding)
        found, expected = candidate.trial.first, self._expected
        if found.samples != expected.samples:
            raise Failure(REFUSED, OTHER_BATCH)
        differences = compare(found.update, expected.update, self._perturbed[rounding], rounding)
        _, candidate.row.difference, candidate.row.tolerance = differences[0]
        if beyond := [each for each in differences if each.found > each.allowed]:
            raise Failure(DIFFERS, " ".join(map(str, beyond[:2])))


def _require_within(peak: int, limit: int) -> None:
    if peak > limit:
        raise Failure(TOO_LARGE)
