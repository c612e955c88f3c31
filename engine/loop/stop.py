"""Stopping all ranks after the same iteration, on a hook's request or on a signal.

After each step, every rank publishes one flag: whether it wants to stop. It polls the flags of the
others after the next step's update. By then the gradient exchange has synchronized the ranks, so
nobody waits. If a flag is set, the ranks exchange the details, and that step is the last:

- After a request, the loop ends normally, with the final checkpoint and evaluation.
- After a signal, all ranks raise `Interrupted`, and the `PeriodicCheckpointer` hook saves in its
  `on_exception`.
"""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from engine import comm
from engine.utils import shared_memory
from engine.utils.signals import Interrupted, stop_signals

from .state import TrainState

logger = logging.getLogger(__name__)

Request = tuple[int, str]  # the last iteration to run, and the reason


class StopController:
    """Decides which iteration is the last.

    Attributes:
        pending: this rank's request, which may not have reached the others yet. It is saved.
        last_iter: the iteration after which training ends, as agreed by all ranks.
        reason: the reason of the agreed request, if any.
    """

    def __init__(self, state: TrainState) -> None:
        self.pending: Request | None = None
        self.last_iter: float = math.inf
        self.reason: str | None = None
        self._state = state
        self._signal = 0
        self._started = False
        self._flags = _LocalFlag()

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Record stop signals during the block, which spans all of `train`, instead of raising."""
        self._started = False
        with stop_signals.handled(), stop_signals.deferred():
            yield

    def request(self, reason: str) -> None:
        """Ask to stop after the next iteration or, if no step has started, before the first."""
        state = self._state
        self.add_requests([(state.iter + 1 if self._started else state.finished_iter, reason)])

    def add_requests(self, requests: Iterable[Request | None]) -> None:
        """Keep the earliest of `requests` and the pending one."""
        self.pending = min(filter(None, [self.pending, *requests]), default=None)

    def start(self, max_iter: int) -> None:
        """Agree on what was requested before the first step. All ranks must call this."""
        self.last_iter, self.reason, self._signal = max_iter - 1, None, 0
        self._flags = _create_flags()
        self._agree()
        self._flags.write(False)
        self._started = True

    def poll(self) -> None:
        """Read the flags from the previous step. If one is set, all ranks agree on the stop."""
        if self._flags.any():
            self._agree()

    def raise_if_interrupted(self) -> None:
        """Raise `Interrupted` if the ranks have agreed on a signal, unless training is complete."""
        if self._signal and self._state.iter < self.last_iter:
            raise Interrupted(self._signal, agreed=True)

    def publish(self) -> None:
        """Tell the other ranks, without waiting, whether this one wants to stop."""
        if self._state.iter < self.last_iter:
            self._flags.write(bool(self.pending or stop_signals.received))

    def _agree(self) -> None:
        by_rank = comm.all_gather((self.pending, stop_signals.received))
        self._signal = max(signal for _, signal in by_rank)
        self.add_requests(request for request, _ in by_rank)
        if self.pending and self.reason is None and self.pending[0] < self.last_iter:
            self.last_iter, self.reason = self.pending
            logger.info("Stopping after iteration %d: %s", *self.pending)


class _LocalFlag:
    """The flag of a single process. The subclasses reach other ranks."""

    def __init__(self) -> None:
        self._flag = False

    def write(self, flag: bool) -> None:
        """Set this rank's flag, without waiting."""
        self._flag = flag

    def any(self) -> bool:
        """Return whether any rank's latest flag is set. Call this once after each `write`."""
        return self._flag


class _SharedMemoryFlags(_LocalFlag):
    """Each write stores `2 * turn + flag`, so a reader can tell whether the flag is current.

    A rank alternates between two words, because it may be one write ahead of the slowest reader.
    """

    def __init__(self, memory: Any) -> None:
        self._words = memoryview(memory).cast("q")
        self._rank, self._ranks = comm.get_rank(), comm.get_world_size()
        self._turn = 0

    def write(self, flag: bool) -> None:
        self._turn += 1
        self._words[self._turn % 2 * self._ranks + self._rank] = 2 * self._turn + flag

    def any(self) -> bool:
        start = self._turn % 2 * self._ranks
        while min(words := self._words[start : start + self._ranks].tolist()) < 2 * self._turn:
            time.sleep(0.0005)
        return max(words) > 2 * self._turn


class _GlooFlags(_LocalFlag):
    """An asynchronous all-reduce, for ranks on several machines."""

    def __init__(self) -> None:
        self._flags = torch.zeros(1, dtype=torch.uint8)
        self._work: Any = None

    def write(self, flag: bool) -> None:
        self._flags.fill_(flag)
        self._work = dist.all_reduce(
            self._flags, dist.ReduceOp.MAX, comm.control_group(), async_op=True
        )

    def any(self) -> bool:
        self._work.wait()
        return bool(self._flags.numpy()[0])


def _create_flags() -> _LocalFlag:
    if comm.get_world_size() == 1:
        return _LocalFlag()
    memory = shared_memory(2 * 8 * comm.get_world_size())
    return _SharedMemoryFlags(memory) if memory else _GlooFlags()
