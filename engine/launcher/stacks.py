"""Finds out what a rank that reports no progress is doing, and describes where it is."""

import gc
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil
import torch

# A rank whose innermost frame is in one of these is only waiting for the others.
_COLLECTIVES = ("torch/distributed/", "torch/nn/parallel/", "engine/comm.py", "parallel/shared_")
_WAITING_PLACES = (*_COLLECTIVES, "torch/autograd/", "torch/cuda/", "engine/events/step_losses.py")
_STUCK = "stuck"
SECONDS_FOR_GPU_TO_FINISH = 0.5

_BUSY_CORES = 0.03
_BUSY_BYTES_PER_SECOND = 1000


class Stack(NamedTuple):
    """Where a rank is, and whether it is `stuck` there or `waiting` for the other ranks."""

    state: str
    text: str = ""


def frames_of(thread: threading.Thread) -> traceback.StackSummary:
    """Return the frames of `thread`, outermost first.

    Before Python 3.12, creating a frame object can start a garbage collection. If that releases
    the GIL, as freeing a tensor does, `thread` leaves the frame, and this one reads freed memory.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        innermost = sys._current_frames().get(thread.ident or 0)
        frames = list(traceback.walk_stack(innermost)) if innermost else []
    finally:
        if was_enabled:
            gc.enable()
    return traceback.StackSummary.extract(reversed(frames))


def is_in_collective(frames: traceback.StackSummary) -> bool:
    return _ends_in(frames, _COLLECTIVES)


def _ends_in(frames: traceback.StackSummary, places: tuple[str, ...]) -> bool:
    return bool(frames) and any(place in frames[-1].filename for place in places)


def capture_stack(thread: threading.Thread, gpu: int | None) -> Stack:
    """Return the stack of `thread`, with those of the threads that it may be waiting for."""
    frames = frames_of(thread)
    text = "".join(frames.format())
    for other in threading.enumerate() if _ends_in(frames, ("/threading.py",)) else ():
        if other is not thread and not other.daemon:
            text += f"Its thread {other.name} is at\n{''.join(frames_of(other).format())}"
    if gpu is not None and _is_blocked(gpu):
        return Stack("waiting for the GPU", text)
    return Stack("waiting" if _ends_in(frames, _WAITING_PLACES) else _STUCK, text)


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
    with suppress(RuntimeError):  # newer Pythons start no thread while they shut down
        thread.start()
        thread.join(SECONDS_FOR_GPU_TO_FINISH)
    return thread.is_alive()


def describe_stacks(stacks: Mapping[int, Stack | None]) -> list[str]:
    """Describe the ranks that are stuck or silent. If all are waiting, describe them all."""
    stuck = {rank: each for rank, each in stacks.items() if each is None or each.state == _STUCK}
    groups: dict[str, list[int]] = {}
    for rank, stack in (stuck or stacks).items():
        if stack is None:
            finding = "no answer; stopped, cut off, or stuck in native code."
        else:
            finding = f"{stack.state} at\n{stack.text.rstrip()}" if stack.text else stack.state
        groups.setdefault(finding, []).append(rank)
    return [
        f"Rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}: {finding}"
        for finding, ranks in groups.items()
    ]


class Activity:
    """Measures the CPU time and the written bytes of this process and its children."""

    def __init__(self) -> None:
        self._totals = (0.0, 0)

    def is_busy(self, seconds: float) -> bool:
        """Return whether they have worked since the last call, which was `seconds` ago."""
        own = psutil.Process()
        cpu, written = time.process_time() - time.thread_time(), 0  # without this measurement
        for process in (own, *own.children(recursive=True)):
            with suppress(psutil.Error, AttributeError):  # macOS does not count the bytes
                times = process.cpu_times()
                cpu += times.children_user + times.children_system
                cpu += 0 if process is own else times.user + times.system
                written += process.io_counters().write_chars
        (cpu_before, written_before), self._totals = self._totals, (cpu, written)
        return (
            cpu - cpu_before > _BUSY_CORES * seconds
            or written - written_before > _BUSY_BYTES_PER_SECOND * seconds
        )
