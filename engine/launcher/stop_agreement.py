"""Telling all ranks, at next to no cost, that one of them wants to stop."""

import time
from typing import Any

import torch
import torch.distributed as dist

from engine import comm
from engine.utils.shared_memory import shared_memory


class StopAgreement:
    """Each rank posts a flag after one step, and reads all flags during the next.

    By then the gradients have been exchanged, so the flags have long arrived and no rank waits.
    This class serves a single process.
    """

    def __init__(self) -> None:
        self._flag = False

    def post(self, flag: bool) -> None:
        self._flag = flag

    def anyone(self) -> bool:
        """Whether any rank's latest post was true. Call this once after each post."""
        return self._flag


class _InSharedMemory(StopAgreement):
    """Each rank owns two words, used in turn, that hold a post's number and its flag."""

    def __init__(self, memory: Any) -> None:
        self._words = memoryview(memory).cast("q")
        self._rank, self._ranks = comm.get_rank(), comm.get_world_size()
        self._turn = 0

    def post(self, flag: bool) -> None:
        self._turn += 1
        self._words[self._turn % 2 * self._ranks + self._rank] = 2 * self._turn + flag

    def anyone(self) -> bool:
        start = self._turn % 2 * self._ranks
        while min(words := self._words[start : start + self._ranks].tolist()) < 2 * self._turn:
            time.sleep(0.0005)
        return max(words) > 2 * self._turn


class _OverGloo(StopAgreement):
    def __init__(self) -> None:
        self._flags = torch.zeros(1, dtype=torch.uint8)
        self._work: Any = None

    def post(self, flag: bool) -> None:
        self._flags.fill_(flag)
        self._work = dist.all_reduce(
            self._flags, dist.ReduceOp.MAX, comm.control_group(), async_op=True
        )

    def anyone(self) -> bool:
        self._work.wait()
        return bool(self._flags.numpy()[0])


def make_stop_agreement() -> StopAgreement:
    """The cheapest kind that reaches every rank. All ranks must call this."""
    if comm.get_world_size() == 1:
        return StopAgreement()
    memory = shared_memory(2 * 8 * comm.get_world_size())
    return _InSharedMemory(memory) if memory else _OverGloo()
