"""State that is spread over ranks, on its way into a checkpoint and back.

A rank saves its part of a value as a shard: a plain dict that says where the part belongs. The
checkpointer joins the shards that the ranks put under the same keys. What comes back is the whole
value, or a `Stored` stand-in from which each rank reads only its own part.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypedDict

import torch


class Shard(TypedDict):
    """`values` lies at `offsets` in a tensor of `whole_shape`, which is None for a non-tensor."""

    values: Any
    whole_shape: tuple[int, ...] | None
    offsets: tuple[int, ...]


class Stored(ABC):
    """A whole tensor that is still on disk."""

    shape: torch.Size

    @abstractmethod
    def read(self, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
        """The part of these `sizes` that starts at `offsets`."""


def is_dtensor(value: object) -> bool:
    """Whether `value` is one of FSDP's tensors. Other strategies never pay for importing them."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_shard(value: object) -> bool:
    """Whether `value` is a `Shard`."""
    return isinstance(value, dict) and value.keys() == Shard.__annotations__.keys()


def local_part(tensor: Any) -> torch.Tensor:
    """The values of `tensor` that this rank holds. Changing them in place changes `tensor`."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor


def as_shard(value: Any) -> Shard:
    """This rank's part of `value`, which is all of it unless FSDP has sharded it."""
    if not isinstance(value, torch.Tensor):
        return Shard(values=value, whole_shape=None, offsets=())
    shape = tuple(value.shape)
    if not is_dtensor(value):
        return Shard(values=value.detach(), whole_shape=shape, offsets=(0,) * len(shape))
    spread: Any = value
    if any(placement.is_partial() for placement in spread.placements):
        return as_shard(spread.full_tensor())
    return Shard(values=local_part(value), whole_shape=shape, offsets=_offsets(value))


def own_part(saved: Any, like: Any = None) -> Any:
    """A `saved` value, sharded as the tensor `like` is; without one, whole."""
    if not is_dtensor(like):
        if isinstance(saved, Stored):
            return saved.read([0] * len(saved.shape), saved.shape)
        return saved["values"] if is_shard(saved) else saved
    local = local_part(like)
    if isinstance(saved, Stored):
        part = saved.read(_offsets(like), local.shape)
    elif is_shard(saved):  # it has not been through a checkpoint, and is still this rank's
        part = saved["values"]
    else:
        ranges = zip(_offsets(like), local.shape, strict=True)
        part = saved[tuple(slice(start, start + size) for start, size in ranges)]
    part = part.to(local.device, copy=True, memory_format=torch.contiguous_format)
    return type(like).from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def saved_shape(saved: Any) -> tuple[int, ...] | None:
    """The whole shape of a saved tensor; None for any other value."""
    if is_shard(saved):
        return saved["whole_shape"]
    return tuple(saved.shape) if isinstance(saved, torch.Tensor | Stored) else None


def _offsets(tensor: Any) -> tuple[int, ...]:
    (chunk,) = tensor.__create_chunk_list__()  # the protocol of torch's distributed checkpoints
    return tuple(chunk.offsets)
