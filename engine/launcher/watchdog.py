"""Noticing that no rank makes progress any more, and saying which one is stuck where."""

import faulthandler
import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from engine import comm
from engine.utils.errors import EXIT_FAILED
from engine.utils.logger import log_to_files_only
from engine.utils.progress import progress_count

from .rendezvous import poll
from .verdict import Verdict, declare

# A rank whose innermost frame is in one of these is only waiting for the others.
_WAITING_PLACES = (
    "torch/distributed/",
    "torch/autograd/",
    "torch/nn/parallel/",
    "torch/cuda/",
    "engine/comm.py",
    "engine/parallel/shared_",
    "engine/events/step_losses.py",
    "engine/launcher/stop_agreement.py",
)
_stores: list[dist.Store] = []


@contextmanager
def job_store(store: dist.Store) -> Iterator[None]:
    """Within the block, the ranks' watchdogs talk through `store`."""
    _stores.append(store)
    try:
        yield
    finally:
        _stores.pop()


@contextmanager
def watchdog(timeout: float) -> Iterator[None]:
    """End the job if, within the block, no rank reports progress for `timeout` seconds.

    It does nothing outside `launch`, where the process is not ours to end.
    """
    if not timeout or not _stores:
        yield
        return
    thread = _Watchdog(_stores[-1].clone(), timeout)  # a waiting collective holds the original
    thread.start()
    try:
        yield
    finally:
        thread.finished.set()
        thread.join()
        faulthandler.cancel_dump_traceback_later()


class _Watchdog(threading.Thread):
    def __init__(self, store: dist.Store, timeout: float) -> None:
        super().__init__(name="watchdog", daemon=True)
        self.finished = threading.Event()
        self._store = store
        self._timeout = min(timeout, 1e8)  # faulthandler takes no more
        self._period = min(timeout / 5, 1.0)
        self._rank, self._world_size = comm.get_rank(), comm.get_world_size()
        self._watched = threading.get_ident()

    def run(self) -> None:
        own = total = -1
        idle = 0.0  # summed rather than read from a clock, so that a suspended job has not hung
        with suppress(dist.DistError):  # the launcher reports a lost store
            while idle < self._timeout:
                # This shows the stack even if native code hangs while it holds the interpreter.
                faulthandler.dump_traceback_later(self._timeout + 3, file=2)
                if self.finished.wait(self._period):
                    return
                own, before = progress_count(), own
                total, before = self._store.add("progress", int(own != before)), total
                idle = idle + self._period if total == before else 0.0
            faulthandler.cancel_dump_traceback_later()
            verdict = declare(self._store, Verdict(EXIT_FAILED, self._report()))
            log_to_files_only(logging.ERROR, verdict.message)
            os._exit(verdict.code)

    def _report(self) -> str:
        frames = traceback.extract_stack(sys._current_frames()[self._watched])
        waiting = any(place in frames[-1].filename for place in _WAITING_PLACES)
        keys = [f"stack/{rank}" for rank in range(self._world_size)]
        self._store.set(keys[self._rank], json.dumps([waiting, "".join(frames.format())]))
        poll(lambda: self._store.check(keys), 2 * self._period + 1)
        stacks = {
            rank: json.loads(self._store.get(key)) if self._store.check([key]) else None
            for rank, key in enumerate(keys)
        }
        head = f"error: The job hangs: no progress for {self._timeout:g} s (WATCHDOG.TIMEOUT)."
        return "\n".join([head, *_blame(stacks)])


def _blame(stacks: dict[int, tuple[bool, str] | None]) -> list[str]:
    """Name the ranks that are not merely waiting or, if all are, show where each one waits."""
    culprits = {rank: stack for rank, stack in stacks.items() if stack is None or not stack[0]}
    groups: dict[str, list[int]] = {}
    for rank, stack in (culprits or stacks).items():
        if stack is None:
            finding = "no answer; stopped, or stuck in native code."
        else:
            finding = f"{'waiting' if stack[0] else 'stuck'} at\n{stack[1].rstrip()}"
        groups.setdefault(finding, []).append(rank)
    return [
        f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: {finding}"
        for finding, ranks in groups.items()
    ]
