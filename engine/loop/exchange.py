"""All-gathers of a few bytes that are cheap enough for every step."""

import pickle
from collections.abc import Callable
from typing import Any

import torch

from engine import comm
from engine.parallel.shared_barrier import SharedMemoryBarrier
from engine.utils import shared_memory

Exchange = Callable[[bytes], bytes]

_PICKLE_BYTES = 8192  # for each rank; a longer pickle is left to `comm.all_gather`
_TAG = 1  # apart from the shards of a checkpoint, which the same group sends


def create_exchange(size: int) -> Exchange:
    """Return a collective that takes `size` bytes, and returns those of all ranks in their order.

    All ranks must call this. Those of one machine use shared memory.
    """
    if comm.get_world_size() == 1:
        return bytes
    memory = shared_memory(2 * size * comm.get_world_size())
    barrier = SharedMemoryBarrier.create(comm.control_group()) if memory else None
    return _SharedMemoryExchange(memory, barrier, size) if barrier else _exchange_over_gloo


def create_all_gather() -> Callable[[Any], list[Any]]:
    """Return a faster `comm.all_gather` for short lists of plain values. All ranks must call it."""
    if comm.get_world_size() == 1:
        return comm.all_gather
    exchange = create_exchange(_PICKLE_BYTES)

    def all_gather(own: Any) -> list[Any]:
        comm.control_group()  # it raises if collectives are disabled
        if len(pickled := pickle.dumps(own)) > _PICKLE_BYTES:
            pickled = pickle.dumps(None)
        table = exchange(pickled.ljust(_PICKLE_BYTES))
        starts = range(0, len(table), _PICKLE_BYTES)
        by_rank = [pickle.loads(table[start : start + _PICKLE_BYTES]) for start in starts]
        return comm.all_gather(own) if None in by_rank else by_rank

    return all_gather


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
    """Bruck's algorithm: in each round, a rank doubles the number of ranks that it has heard of.

    Gloo's own collectives take a round for each rank, and hand the work to another thread.
    """
    group = comm.control_group()
    rank, ranks, size = group.rank(), group.size(), len(own)
    table = bytearray(own * ranks)  # this rank's bytes, and then those of the ranks after it
    known = 1
    while known < ranks:
        part: Any = {"dtype": torch.uint8, "count": size * min(known, ranks - known)}
        new = torch.frombuffer(table, offset=size * known, **part)
        receiving = group.recv([new], (rank + known) % ranks, _TAG)
        group.send([torch.frombuffer(table, **part)], (rank - known) % ranks, _TAG).wait()
        receiving.wait()
        known *= 2
    of_rank_0 = size * (ranks - rank)
    return bytes(table[of_rank_0:] + table[:of_rank_0])
