"""Changing a model's buffers for a while only."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from engine import comm


@contextmanager
def preserved_buffers(model: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Give the buffers that this rank holds, and put their values back afterwards."""
    own = [(buffer, buffer.clone()) for buffer in model.buffers() if not buffer.is_meta]
    try:
        yield [buffer for buffer, _ in own]
    finally:
        for buffer, value in own:
            buffer.detach().copy_(value)


@contextmanager
def shared_buffers(
    model: nn.Module, source: int = 0, group: dist.ProcessGroup | None = None
) -> Iterator[None]:
    """Within this, the ranks of `group` hold the buffers of rank `source`.

    Each rank has BatchNorm statistics of its own, but a checkpoint's are those of the first.
    """
    with preserved_buffers(model) as buffers:
        for buffer in buffers if comm.get_world_size() > 1 else ():
            shared = buffer.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(shared, source, group)
            buffer.detach().copy_(shared)
        yield
