"""DDP's gradient averaging for the CPU ranks of one machine, through shared memory.

DDP's buckets are moved into the shared memory, so no gradient is copied in or out, and the job
needs no more memory than with gloo. After the last bucket the ranks wait at one barrier. Each then
averages its share of every bucket and writes the result to all ranks' gradients. Starting earlier
would gain nothing, because the backward pass keeps the cores busy.
"""

import mmap
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from engine.utils.shared_memory import shared_memory

from .shared_barrier import SharedMemoryBarrier
from .sparse import sparse_embeddings

_ALIGNMENT = 64  # a cache line, as torch aligns its own tensors
_CHUNK_BYTES = 256 * 1024  # for each thread: a sum stays in its core's cache until it is written


def use_shared_memory(ddp: DistributedDataParallel) -> bool:
    """Make `ddp` average its gradients in shared memory if possible, and return whether it will.

    Every rank of its process group must call this, and all get the same answer. False leaves `ddp`
    as it was: it is not on CPU, spans machines or has sparse gradients, or memory is short. All the
    memory is reserved now, so it cannot run out in training.

    Each element is summed in rank order, so the bits do not depend on how DDP forms its buckets.
    The backward pass raises `torch.distributed.DistError` if another rank has died.
    """
    if not _is_supported(ddp):
        return False
    group = ddp.process_group
    # However DDP groups the parameters, there are at most as many buckets as parameters.
    region_size = sum(_aligned(p.nbytes) for p in ddp.parameters() if p.requires_grad)
    memory = shared_memory(region_size * group.size(), group)
    barrier = None if memory is None else SharedMemoryBarrier.create(group)
    if memory is None or barrier is None:
        return False
    ddp.register_comm_hook(_Reducer(memory, barrier, group), _Reducer.average_in_shared_memory)
    return True


def _is_supported(ddp: DistributedDataParallel) -> bool:
    return (
        ddp.device_type == "cpu"
        and ddp.process_group.size() > 1
        and "gloo" in dist.get_backend(ddp.process_group)
        and not ddp.skip_all_reduce_unused_params  # the last bucket might never come
        and all(parameter.numel() for parameter in ddp.parameters())  # a bucket might be empty
        and not sparse_embeddings(ddp)
    )


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _Bucket:
    """One of DDP's buckets, with every rank's copy of it."""

    def __init__(self, copies: list[torch.Tensor], rank: int) -> None:
        self.own = copies[rank]
        # DDP reads a future's value only after the last bucket's hook has returned.
        self.result: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        self._sum_dtype = torch.promote_types(self.own.dtype, torch.float32)
        self._scale = torch.tensor(1 / len(copies), dtype=self._sum_dtype)
        length = _CHUNK_BYTES * torch.get_num_threads() // self.own.element_size()
        shares = [copy.tensor_split(len(copies))[rank] for copy in copies]
        self._chunks = list(zip(*(share.split(length) for share in shares), strict=True))

    def average_share(self) -> None:
        """Write the mean of this rank's share of the elements into every rank's copy."""
        for first, *others in self._chunks:
            total = first.to(self._sum_dtype)  # `first` itself, unless that is of half precision
            for other in others:
                total.add_(other)
            total.mul_(self._scale)
            if total is not first:
                first.copy_(total)
            for other in others:
                other.copy_(first)


class _Reducer:
    """The state of one DDP module's hook. Each rank owns an equal region of `memory`."""

    def __init__(
        self, memory: mmap.mmap, barrier: SharedMemoryBarrier, group: dist.ProcessGroup
    ) -> None:
        self._memory = memory
        self._barrier = barrier
        self._rank = group.rank()
        self._regions = range(0, len(memory), len(memory) // group.size())
        self._buckets: list[_Bucket] = []

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or unpickled DDP module has no hook, but DDP copies the hook's state regardless.
        return type(None), ()

    def average_in_shared_memory(
        self, bucket: dist.GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        """DDP's communication hook, which gets the buckets in order."""
        index, gradients = bucket.index(), bucket.buffer()
        if not self._is_in_shared_memory(index, gradients):
            self._move_to_shared_memory(index, gradients)
        if bucket.is_last():
            del self._buckets[index + 1 :]
            self._barrier.wait()
            for each in self._buckets:
                each.average_share()
            self._barrier.wait()
        return self._buckets[index].result

    def _is_in_shared_memory(self, index: int, gradients: torch.Tensor) -> bool:
        """This is False in the first step, and again after DDP has regrouped its buckets."""
        buckets = self._buckets
        return index < len(buckets) and buckets[index].own.data_ptr() == gradients.data_ptr()

    def _move_to_shared_memory(self, index: int, gradients: torch.Tensor) -> None:
        del self._buckets[index:]
        offset = sum(_aligned(bucket.own.nbytes) for bucket in self._buckets)
        starts = [region + offset for region in self._regions]
        bucket = _Bucket([self._view(start, gradients) for start in starts], self._rank)
        bucket.own.copy_(gradients)
        moved = _swap_memory(gradients, self._view(starts[self._rank], gradients))
        bucket.result.set_result(gradients if moved else bucket.own)
        self._buckets.append(bucket)

    def _view(self, start: int, like: torch.Tensor) -> torch.Tensor:
        return torch.frombuffer(self._memory, dtype=like.dtype, count=like.numel(), offset=start)


def _swap_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Swap the memory of two tensors and all their views. Return False if torch cannot.

    There is no public API for this. Without it, each step copies the gradients in and out.
    """
    swap = getattr(first.untyped_storage(), "_swap_data_ptr_", None)
    if swap is not None:
        swap(second.untyped_storage())
    return swap is not None
