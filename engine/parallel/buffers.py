"""Contexts that change a model's buffers temporarily."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from engine import comm


@contextmanager
def preserved_buffers(model: nn.Module) -> Iterator[list[torch.Tensor]]:
    """Yield this rank's buffers, and restore their values on exit."""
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
    """Give the ranks of `group` the buffers of rank `source` for the block.

    Each rank has its own BatchNorm statistics, but a checkpoint holds only the first rank's.
    """
    with preserved_buffers(model) as buffers:
        for buffer in buffers if comm.get_world_size() > 1 else ():
            shared = buffer.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(shared, source, group)
            buffer.detach().copy_(shared)
        yield
