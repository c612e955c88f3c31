"""Ends a job in which no rank makes progress, and reports where each rank is stuck."""

import faulthandler
import json
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
import torch.distributed as dist

from engine import comm
from engine.utils.errors import EXIT_FAILED
from engine.utils.logger import log_to_files_only
from engine.utils.progress import progress_count

from .failure import JobFailure, report_failure
from .rendezvous import poll

# A rank whose innermost frame is in one of these is only waiting for the others.
_WAITING_PLACES = (
    "torch/distributed/",
    "torch/autograd/",
    "torch/nn/parallel/",
    "torch/cuda/",
    "engine/comm.py",
    "engine/parallel/shared_",
    "engine/events/step_losses.py",
    "engine/loop/stop.py",
)
_STUCK = "stuck"
_SECONDS_FOR_GPU_TO_FINISH = 0.5
# Global because `launch` passes nothing to `main_func` but the user's arguments.
_stores: list[dist.Store] = []


@contextmanager
def job_store(store: dist.Store) -> Iterator[None]:
    """Set the store through which watchdogs started in the block communicate."""
    _stores.append(store)
    try:
        yield
    finally:
        _stores.pop()


@contextmanager
def watchdog(timeout: float) -> Iterator[None]:
    """End the job if, within the block, no rank reports progress for `timeout` seconds.

    It does nothing outside `launch`, where the process belongs to the caller.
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
        self._gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    def run(self) -> None:
        own = total = -1
        idle = 0.0  # summed rather than read from a clock, so that a suspended job has not hung
        with suppress(dist.DistError):  # the launcher reports a lost store
            while idle < self._timeout:
                # This shows the stack even if native code hangs while it holds the GIL.
                faulthandler.dump_traceback_later(self._timeout + 3, file=2)
                if self.finished.wait(self._period):
                    return
                own, before = progress_count(), own
                total, before = self._store.add("progress", int(own != before)), total
                idle = idle + self._period if total == before else 0.0
            faulthandler.cancel_dump_traceback_later()
            failure = report_failure(self._store, JobFailure(EXIT_FAILED, self._report()))
            log_to_files_only(logging.ERROR, failure.message)
            os._exit(failure.code)

    def _report(self) -> str:
        frames = traceback.extract_stack(sys._current_frames()[self._watched])
        if self._gpu is not None and _is_blocked(self._gpu):
            state = "waiting for the GPU"
        else:
            waiting = any(place in frames[-1].filename for place in _WAITING_PLACES)
            state = "waiting" if waiting else _STUCK
        keys = [f"stack/{rank}" for rank in range(self._world_size)]
        self._store.set(keys[self._rank], json.dumps([state, "".join(frames.format())]))
        poll(lambda: self._store.check(keys), 2 * self._period + 1 + _SECONDS_FOR_GPU_TO_FINISH)
        stacks = {
            rank: json.loads(self._store.get(key)) if self._store.check([key]) else None
            for rank, key in enumerate(keys)
        }
        head = f"error: The job hangs: no progress for {self._timeout:g} s (WATCHDOG.TIMEOUT)."
        return "\n".join([head, *_describe_stacks(stacks)])


def _is_blocked(gpu: int) -> bool:
    """Return whether `gpu` is blocked, for example on a collective that a rank never joined.

    NCCL's collectives return at once, so a rank that waits for the others blocks at any later line
    that needs its GPU. Its stack alone would make it look stuck.
    """

    def wait() -> None:
        with suppress(RuntimeError):  # a GPU that has failed is not blocked
            torch.cuda.synchronize(gpu)

    # Unlike a query, which may block in the driver too, this releases the GIL.
    thread = threading.Thread(target=wait, daemon=True)
    thread.start()
    thread.join(_SECONDS_FOR_GPU_TO_FINISH)
    return thread.is_alive()


def _describe_stacks(stacks: dict[int, tuple[str, str] | None]) -> list[str]:
    """Describe the ranks that are stuck or silent. If all are waiting, describe them all."""
    stuck = {rank: each for rank, each in stacks.items() if each is None or each[0] == _STUCK}
    groups: dict[str, list[int]] = {}
    for rank, stack in (stuck or stacks).items():
        if stack is None:
            finding = "no answer; stopped, or stuck in native code."
        else:
            finding = f"{stack[0]} at\n{stack[1].rstrip()}"
        groups.setdefault(finding, []).append(rank)
    return [
        f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: {finding}"
        for finding, ranks in groups.items()
    ]
