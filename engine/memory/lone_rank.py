"""One process standing in for one rank of a job of any size."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from engine import comm

from .operators import OperatorMode, result_types, tensors_among
from .weightless import is_fake


@contextmanager
def lone_rank(rank: int, world_size: int) -> Iterator[None]:
    """Be `rank` of `world_size`. Collectives return at once, and what they bring is meaningless."""
    if world_size == 1:
        yield
        return
    # Importing this registers the backend.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        comm.create_local_process_group(world_size)
        with (
            _IdleCollectives(),
            # A receiver keeps its own objects, where it would unpickle uninitialised memory.
            patch.object(dist, "broadcast_object_list", lambda *_, **__: None),
            patch.object(dist, "all_gather_object", _repeat_own),
            patch.object(torch, "chunk", _chunk),
        ):
            yield
    finally:
        dist.destroy_process_group()


def _repeat_own(object_list: list[Any], obj: Any, *_: Any, **__: Any) -> None:
    object_list[:] = [obj] * len(object_list)


def _chunk(input: torch.Tensor, chunks: int, dim: int = 0) -> tuple[torch.Tensor, ...]:
    """FSDP cuts each weight into a piece for every rank, and fake tensors are slow to make.

    Having no values, equal pieces can all be the same one.
    """
    if not is_fake(input) or input.grad_fn or not input.numel():
        return input.chunk(chunks, dim)
    size = math.ceil(input.size(dim) / chunks)
    count, rest = divmod(input.size(dim), size)
    last = (input.narrow(dim, count * size, rest),) if rest else ()
    return (input.narrow(dim, 0, size),) * count + last


class _IdleCollectives(OperatorMode):
    """What the fake backend lacks: it takes no fake tensors, and its futures have no value."""

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if operator.namespace != "c10d":
            return operator(*args, **kwargs)
        if not any(map(is_fake, tensors_among(*args))):
            operator(*args, **kwargs)
        if operator is torch.ops.c10d.recv_.default and args[0][0].dtype == torch.int32:
            args[0][0].fill_(1)  # torch 2.13's stages vote on knowing their shapes, and 1 says yes
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(tensors_among(args[0]))
        work = torch._C._distributed_c10d._create_work_from_future(future).boxed()
        return (args[0], work) if len(result_types(operator)) == 2 else work
