"""Values that are sharded over the ranks: saving them, loading them and taking their norms.

A rank saves its part of a value as a shard: a plain dict that says where the part belongs. The
checkpointer joins the shards that the ranks put under the same keys. Loading gives either the whole
value, or a `StoredTensor` from which each rank reads only its own part.
"""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypedDict

import torch
import torch.distributed as dist


class Shard(TypedDict):
    """`values` starts at `offsets` in a tensor of `whole_shape`, or is whole if that is None."""

    values: Any
    whole_shape: tuple[int, ...] | None
    offsets: tuple[int, ...]


class StoredTensor(ABC):
    """A whole tensor that is still on disk."""

    shape: torch.Size

    @abstractmethod
    def read(self, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
        """Read the part of these `sizes` that starts at `offsets`."""


def is_dtensor(value: object) -> bool:
    """Return whether `value` is a `DTensor`, without importing that slow module."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_shard(value: object) -> bool:
    """Return whether `value` is a `Shard`."""
    return isinstance(value, dict) and value.keys() == Shard.__annotations__.keys()


def contains_shards(state: object) -> bool:
    """Return whether nested dicts and lists hold anything of which each rank has only a part."""
    if is_shard(state) or is_dtensor(state):
        return True
    items = state.values() if isinstance(state, dict) else state if isinstance(state, list) else ()
    return any(map(contains_shards, items))


def local_part(tensor: Any) -> torch.Tensor:
    """Return the values of `tensor` that this rank holds. They share memory with `tensor`."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():  # it then runs no operator
        local = tensor.to_local()
    return local.detach() if local.requires_grad else local


def sharding_groups(tensor: Any) -> list[dist.ProcessGroup]:
    """Return the group of each mesh dimension along which the ranks hold different parts."""
    if not is_dtensor(tensor):
        return []
    mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
    return [mesh.get_group(i) for i, p in placements if not p.is_replicate() and mesh.size(i) > 1]


def as_shard(value: Any) -> Shard:
    """Return this rank's part of `value`, which is all of it unless it is a `DTensor`."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return Shard(values=value, whole_shape=None, offsets=())
    shape = tuple(value.shape)
    if not is_dtensor(value):
        return Shard(values=value.detach(), whole_shape=shape, offsets=(0,) * len(shape))
    dtensor: Any = value
    if any(placement.is_partial() for placement in dtensor.placements):
        return as_shard(dtensor.full_tensor())
    return Shard(values=local_part(value), whole_shape=shape, offsets=_offsets(value))


def read_local_part(saved: Any, like: Any = None) -> Any:
    """Return `saved`, sharded like the tensor `like`. It is whole unless `like` is a `DTensor`."""
    if not is_dtensor(like):
        if isinstance(saved, StoredTensor):
            return saved.read([0] * len(saved.shape), saved.shape)
        return saved["values"] if is_shard(saved) else saved
    local = local_part(like)
    if isinstance(saved, StoredTensor):
        part = saved.read(_offsets(like), local.shape)
    elif is_shard(saved):  # exported by this rank, and never saved
        part = saved["values"]
    else:
        part = view_of(saved.to_dense(), _offsets(like), local.shape)
    part = part.to(local.device, copy=True, memory_format=torch.contiguous_format)
    return type(like).from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def view_of(whole: torch.Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
    """Return a view of the part of `whole` that has these `sizes` and starts at `offsets`."""
    return whole[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]


def saved_shape(saved: Any) -> tuple[int, ...] | None:
    """Return the whole shape of a saved tensor, or None for any other value."""
    if is_shard(saved):
        return saved["whole_shape"]
    return tuple(saved.shape) if isinstance(saved, torch.Tensor | StoredTensor) else None


def all_reduce_norms(own: torch.Tensor, p: float, group: dist.ProcessGroup) -> torch.Tensor:
    """Combine each rank's p-norms `own` of its shards into the norms of the whole tensors."""
    if p == math.inf:
        # Not every backend's maximum keeps a NaN.
        joined = own.nan_to_num(math.inf, math.inf)
        dist.all_reduce(joined, dist.ReduceOp.MAX, group)
        return joined
    power = p or 1  # the 0-norm is a count
    joined = own.double().pow(power)
    dist.all_reduce(joined, group=group)
    return joined.pow(1 / power).to(own.dtype)


def is_nested_shard(placement: object) -> bool:
    """Return whether `placement` is how FSDP shards rows that tensor parallelism has split."""
    return hasattr(placement, "split_factor")


def _offsets(tensor: Any) -> tuple[int, ...]:
    """Return where this rank's part starts. torch's own method takes seconds on 1,024 ranks."""
    mesh, offsets, sizes = tensor.device_mesh, [0] * tensor.ndim, list(tensor.shape)
    sharding = [(at, each) for at, each in enumerate(tensor.placements) if not each.is_replicate()]
    for at, placement in sorted(sharding, key=lambda pair: is_nested_shard(pair[1])):
        length = sizes[placement.dim]
        longest = math.ceil(length / mesh.size(at))
        start = min(longest * mesh.get_coordinate()[at], length)
        offsets[placement.dim] += start
        sizes[placement.dim] = min(longest, length - start)
    return tuple(offsets)
