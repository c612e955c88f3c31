"""An all-gather of a few bytes that is cheap enough for every step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from engine import comm
from engine.parallel.shared_barrier import SharedMemoryBarrier
from engine.utils import shared_memory

Exchange = Callable[[bytes], bytes]


def create_exchange(size: int) -> Exchange:
    """Return a collective that takes `size` bytes, and returns those of all ranks in their order.

    All ranks must call this. Those of one machine use shared memory.
    """
    if comm.get_world_size() == 1:
        return bytes
    memory = shared_memory(2 * size * comm.get_world_size())
    barrier = SharedMemoryBarrier.create(comm.control_group()) if memory else None
    return _SharedMemoryExchange(memory, barrier, size) if barrier else _exchange_over_gloo


class _SharedMemoryExchange:
    """A rank alternates between two places, because it may be one turn ahead of the slowest."""

    def __init__(self, memory: Any, barrier: SharedMemoryBarrier, size: int) -> None:
        self._memory, self._barrier = memory, barrier
        self._offset, self._total = size * comm.get_rank(), size * comm.get_world_size()
        self._start = 0

    def __call__(self, own: bytes) -> bytes:
        start = self._start = self._total - self._start
        self._memory[start + self._offset : start + self._offset + len(own)] = own
        self._barrier.wait()
        return self._memory[start : start + self._total]


def _exchange_over_gloo(own: bytes) -> bytes:
    table = np.zeros((comm.get_world_size(), len(own)), np.uint8)
    table[comm.get_rank()] = np.frombuffer(own, np.uint8)
    dist.all_reduce(torch.from_numpy(table), dist.ReduceOp.MAX, comm.control_group())
    return table.tobytes()
