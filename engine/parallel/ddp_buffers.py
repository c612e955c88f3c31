"""Keeps DDP from broadcasting tensors that it cannot: it would raise, or abort the process."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from engine import comm

from .buffers import buffers_of, can_overwrite, owner_of, same_layouts, set_buffer
from .materialize import broadcast_from_rank_0

_IGNORED = "_ddp_params_and_buffers_to_ignore"
_SENDABLE_TYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.cfloat, torch.cdouble),
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
}


@contextmanager
def unsendable_tensors_ignored(model: nn.Module, options: dict[str, Any]) -> Iterator[None]:
    """Construct DDP with `options` in this block. Such tensors get rank 0's values here instead."""
    if options.get("process_group") is not None:  # the ranks outside it do not come here
        yield
        return
    users_own, unsendable = vars(model).get(_IGNORED), _unsendable(model)
    ignored = {*getattr(model, _IGNORED, ())}
    if options.get("init_sync", True):
        _copy_from_rank_0(model, {k: v for k, v in unsendable.items() if k not in ignored})
        # With this older form of the option, DDP would leave each rank its own initial buffers.
        if not options.get("broadcast_buffers", True):
            for name, buffer in buffers_of(model).items():
                if name not in ignored and name not in unsendable:
                    broadcast_from_rank_0(buffer, buffer.device)
    vars(model)[_IGNORED] = [*ignored, *unsendable]
    try:
        yield
    finally:
        del vars(model)[_IGNORED]
        vars(model).update({} if users_own is None else {_IGNORED: users_own})


def watch_broadcasts(ddp: Any) -> None:
    """Compare the shapes before each broadcast, unless only normalization layers have buffers."""
    owners = (owner_of(ddp, name)[0] for name in buffers_of(ddp))
    may_differ = not all(hasattr(owner, "running_mean") for owner in owners)
    if may_differ and ddp.broadcast_buffers and ddp.process_group.size() == comm.get_world_size():
        ddp.register_forward_pre_hook(_update_ignored)


def _update_ignored(ddp: Any, inputs: Any) -> None:
    """The ranks exchange one number, and their shapes only if that has changed."""
    if not ddp.require_forward_param_sync:
        return
    buffers = dict(ddp.module.named_buffers())
    layouts = repr([(name, buffer.shape, buffer.dtype) for name, buffer in buffers.items()])
    checksum = np.array([zlib.crc32(layouts.encode())], np.int64)
    dist.all_reduce(torch.from_numpy(checksum), group=comm.control_group())
    if vars(ddp).get("_layout_checksum") != checksum[0]:
        vars(ddp)["_layout_checksum"] = int(checksum[0])
        ignored = {*getattr(ddp.module, _IGNORED, ()), *_unsendable(ddp.module)}
        ddp.parameters_to_ignore = ignored
        # DDP skips the broadcast if this list is empty, and renews it only afterwards.
        ddp.modules_buffers = [buffer for name, buffer in buffers.items() if name not in ignored]


def _unsendable(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the sparse, expanded and differently shaped buffers, and tensors of other types."""
    buffers = buffers_of(model)
    differing = buffers.keys() - same_layouts(buffers)
    tensors = dict(model.named_parameters()) | buffers
    return {
        name: tensor
        for name, tensor in tensors.items()
        if name in differing
        or not can_overwrite(tensor.detach())
        or tensor.dtype not in _SENDABLE_TYPES
    }


def _copy_from_rank_0(model: nn.Module, tensors: dict[str, torch.Tensor]) -> None:
    shapes = comm.all_gather({name: tensor.shape for name, tensor in tensors.items()})
    for name, tensor in tensors.items():
        if all(other.get(name) == tensor.shape for other in shapes):
            values = broadcast_from_rank_0(tensor, tensor.device)
            if isinstance(tensor, nn.Parameter):
                tensor.data = values
            else:
                set_buffer(model, name, values)
