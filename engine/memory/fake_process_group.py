"""Simulates one rank of a job of any size in a single process."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from engine import comm

from .fake_tensors import is_fake
from .torch_internals import (
    OperatorMode,
    flatten_tensors,
    forget_device_meshes,
    replace_attribute,
    result_types,
)


@contextmanager
def fake_process_group(rank: int, world_size: int) -> Iterator[None]:
    """Act as `rank` of `world_size`. Collectives return at once, with meaningless values."""
    if world_size == 1:
        yield
        return
    dist.init_process_group("fake", rank=rank, world_size=world_size)
    try:
        with (
            _FakeCollectives(),
            # The fake backend delivers uninitialized memory, which cannot be unpickled.
            replace_attribute(dist, "broadcast_object_list", lambda *_, **__: None),
            replace_attribute(dist, "all_gather_object", _all_gather_object),
            replace_attribute(torch, "chunk", _chunk),
        ):
            comm.create_local_process_group(world_size)
            yield
    finally:
        dist.destroy_process_group()
        forget_device_meshes()


def _all_gather_object(object_list: list[Any], obj: Any, *_: Any, **__: Any) -> None:
    object_list[:] = [obj] * len(object_list)


def _chunk(input: torch.Tensor, chunks: int, dim: int = 0) -> tuple[torch.Tensor, ...]:
    """`torch.chunk` that reuses one fake tensor for all chunks of equal size.

    FSDP makes a chunk of each weight for every rank, and fake tensors are slow to create.
    """
    if not is_fake(input) or input.grad_fn or not input.numel():
        return input.chunk(chunks, dim)
    size = math.ceil(input.size(dim) / chunks)
    count, rest = divmod(input.size(dim), size)
    last = (input.narrow(dim, count * size, rest),) if rest else ()
    return (input.narrow(dim, 0, size),) * count + last


class _FakeCollectives(OperatorMode):
    """Completes the fake backend, which rejects fake tensors and returns empty futures."""

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.namespace != "c10d":
            return operator(*args, **kwargs)
        if not any(map(is_fake, flatten_tensors(*args))):
            operator(*args, **kwargs)
        if operator is torch.ops.c10d.recv_.default and args[0][0].dtype == torch.int32:
            args[0][0].fill_(1)  # tells torch 2.13's pipeline stages that all shapes are known
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(flatten_tensors(args[0]))
        # There is no public way to make a `Work` from a future.
        work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
        return (args[0], work) if len(result_types(operator)) == 2 else work
