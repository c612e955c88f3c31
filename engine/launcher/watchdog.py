"""Ends a job in which no rank makes progress, and reports where each rank is stuck.

Training and evaluation report their progress. Other code, such as a user's own loop or the loading
of a data set, may not, so there a rank that computes or writes counts as making progress too.
"""

import json
import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

import torch
import torch.distributed as dist

from engine.utils.errors import EXIT_FAILED
from engine.utils.logger import log_to_files_only
from engine.utils.progress import progress_count, report_progress
from engine.utils.signals import stop_signals_blocked

from . import stacks
from .failure import JobFailure, report_failure
from .native_hangs import NativeHangMonitor
from .rendezvous import TimedStore, poll

logger = logging.getLogger(__name__)

_SCORING_FACTOR = 10
_SHORTEST_STORE_TIMEOUT = 10
# Global because `launch` passes nothing to `main_func` but the user's arguments.
_watchdogs: list["Watchdog"] = []


@dataclass(frozen=True)
class Timeouts:
    """The seconds without progress after which a job hangs, as in the config's `WATCHDOG`."""

    usual: float = 1800.0
    scoring: float = 0.0

    def limit(self, scoring: bool) -> float:
        """Return the timeout that applies, or 0 if the watchdog is off."""
        longer = self.usual and (self.scoring or _SCORING_FACTOR * self.usual)
        return max(longer, self.usual) if scoring else self.usual

    @property
    def of_store(self) -> float:
        """How long machine 0 may be out of reach before it counts as lost, or 0 for no limit."""
        return self.usual and max(self.usual, _SHORTEST_STORE_TIMEOUT)


class Phase(Enum):
    OTHER = auto()
    STEPS = auto()  # of training or of an evaluation
    SCORING = auto()


def current_timeouts() -> Timeouts:
    return _watchdogs[-1].timeouts if _watchdogs else Timeouts()


def set_timeouts(**seconds: float) -> None:
    """Change fields of the job's `Timeouts`. Outside `launch` there is no watchdog to change."""
    for watchdog in _watchdogs[-1:]:
        watchdog.change(watchdog.phase, replace(watchdog.timeouts, **seconds))


@contextmanager
def watched_as(phase: Phase) -> Iterator[None]:
    """Tell the watchdog, if there is one, what the block does."""
    if not _watchdogs:
        yield
        return
    watchdog = _watchdogs[-1]
    before = watchdog.phase
    watchdog.change(phase, watchdog.timeouts)
    try:
        yield
    finally:
        watchdog.change(before, watchdog.timeouts)


def watch_shutdown(timeouts: Timeouts) -> None:
    """Watch this process from the end of its main thread, while it waits for other threads."""
    for thread in threading.enumerate():
        if isinstance(thread, _ShutdownWatchdog):
            thread.timeouts = timeouts
            return
    _ShutdownWatchdog(timeouts).start()


class Watchdog(threading.Thread):
    """Watches the thread that creates it, from `__enter__` on.

    Args:
        store: the job's, which the ranks share. Without one, a wait for the network is watched,
            and no hang that holds the GIL.
    """

    def __init__(
        self,
        timeouts: Timeouts,
        store: dist.Store | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        super().__init__(name="watchdog", daemon=True)
        self.timeouts, self.phase = timeouts, Phase.OTHER
        # A waiting collective holds the original store.
        self._store: Any = store.clone() if store else dist.HashStore()
        if world_size > 1:
            self._store = TimedStore(self._store, timeouts.of_store)
        self._watches_job = store is not None
        self._rank, self._world_size = rank, world_size
        self._watched = threading.current_thread()
        self._gpu: int | None = None
        self._finished = threading.Event()
        self._monitor: NativeHangMonitor | None = None
        self._lock = threading.Lock()
        self._claims_scoring = False
        self._activity = stacks.Activity()
        self._frames: object = None
        self._seconds_at_line = 0.0

    def __enter__(self) -> "Watchdog":
        if self._watches_job:
            with stop_signals_blocked():  # its process must survive a signal to the whole job
                self._monitor = NativeHangMonitor(self._rank)
            self._monitor.start()
        self.change(self.phase, self.timeouts)
        self.start()
        _watchdogs.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _watchdogs.remove(self)
        self._finished.set()
        if self._monitor:
            self._monitor.stop()
        self.join()

    def change(self, phase: Phase, timeouts: Timeouts) -> None:
        """Enter another phase. The others learn of it now, in case this rank keeps the GIL."""
        report_progress()
        self.phase, self.timeouts = phase, timeouts
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        if self._monitor:
            self._monitor.set_timeout(timeouts.limit(phase is Phase.SCORING))
        with suppress(dist.DistError):
            if self._claims_scoring:  # or its long silence would count against the usual timeout
                self._store.add("progress", 1)
            self._claim_scoring()

    def mark_finished(self) -> None:
        """Keep this rank out of the report of another one that hangs after this one has exited."""
        with suppress(dist.DistError):
            self._store.set(f"stack/{self._rank}", json.dumps(stacks.Stack("finished")))

    def run(self) -> None:
        own = total = -1
        idle = 0.0  # summed rather than read from a clock, so that a suspended job has not hung
        while not self._finished.wait(period := min(self.timeouts.usual / 5, 1.0) or 1.0):
            own, before = progress_count(), own
            progressed = own != before or self._works_silently(period)
            try:
                self._claim_scoring(is_overdue=idle >= self.timeouts.usual)
                scoring = self._store.add("scoring", 0) > 0
                total, before = self._store.add("progress", int(progressed)), total
            except dist.DistError:  # machine 0 is out of reach, so this rank decides alone
                self._store, self._claims_scoring = dist.HashStore(), False
                continue
            idle = idle + period if total == before else 0.0
            if 0 < self.timeouts.limit(scoring) <= idle:
                self._end_job(scoring)

    def _claim_scoring(self, is_overdue: bool = False) -> None:
        """Count this rank as scoring, unless it has long been waiting for another one."""
        with self._lock:
            claims = self.phase is Phase.SCORING and not (
                is_overdue and stacks.is_in_collective(stacks.frames_of(self._watched))
            )
            if claims != self._claims_scoring:
                self._store.add("scoring", 1 if claims else -1)
                self._claims_scoring = claims

    def _works_silently(self, period: float) -> bool:
        if self.phase is not Phase.OTHER or not self.timeouts.usual:
            return False
        frames, before = stacks.frames_of(self._watched), self._frames
        self._frames = frames
        # NCCL keeps a core busy while it waits.
        is_waiting = frames == before and stacks.is_in_collective(frames)
        is_busy = self._activity.is_busy(period) and not is_waiting
        seconds = self._seconds_at_line
        self._seconds_at_line = seconds + period if is_busy and frames == before else 0.0
        if seconds < self.timeouts.usual <= self._seconds_at_line:
            message = "Rank %d has been at one line for %g s. It is busy, so the job goes on:\n%s"
            logger.warning(message, self._rank, self.timeouts.usual, "".join(frames.format()))
        return is_busy

    def _end_job(self, scoring: bool) -> None:
        key = "WATCHDOG.SCORING_TIMEOUT" if scoring else "WATCHDOG.TIMEOUT"
        head = f"error: The job hangs: no progress for {self.timeouts.limit(scoring):g} s ({key})."
        lines = stacks.describe_stacks(self._gather_stacks())
        failure = report_failure(self._store, JobFailure(EXIT_FAILED, "\n".join([head, *lines])))
        log_to_files_only(logging.ERROR, failure.message)
        os._exit(failure.code)

    def _gather_stacks(self) -> dict[int, stacks.Stack | None]:
        found: dict[int, stacks.Stack | None] = dict.fromkeys(range(self._world_size))
        found[self._rank] = stacks.capture_stack(self._watched, self._gpu)
        keys = [f"stack/{rank}" for rank in found]
        with suppress(dist.DistError):
            self._store.set(keys[self._rank], json.dumps(found[self._rank]))
            poll(lambda: self._store.check(keys), 3 + stacks.SECONDS_FOR_GPU_TO_FINISH)
            for rank, key in enumerate(keys):
                if self._store.check([key]):
                    found[rank] = stacks.Stack(*json.loads(self._store.get(key)))
        return found


class _ShutdownWatchdog(Watchdog):
    def run(self) -> None:
        self._watched = threading.main_thread()
        # Python waits for thread pools while the main thread still counts as alive.
        while [frame.name for frame in stacks.frames_of(self._watched)[:1]] != ["_shutdown"]:
            self._watched.join(1)
            if not self._watched.is_alive():
                break
        super().run()
