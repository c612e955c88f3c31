"""Evaluating the same buffers on every rank."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

from engine import comm


@contextmanager
def shared_buffers(
    model: nn.Module, source: int = 0, group: dist.ProcessGroup | None = None
) -> Iterator[None]:
    """Within this, the ranks of `group` hold the buffers of rank `source`.

    Each rank has BatchNorm statistics of its own, but a checkpoint's are those of the first.
    """
    own = [(buffer, buffer.clone()) for buffer in model.buffers() if not buffer.is_meta]
    if comm.get_world_size() > 1:
        for buffer, _ in own:
            shared = buffer.detach().clone(memory_format=torch.contiguous_format)
            dist.broadcast(shared, source, group)
            buffer.detach().copy_(shared)
    try:
        yield
    finally:
        for buffer, value in own:
            buffer.detach().copy_(value)
