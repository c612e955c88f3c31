"""A whole copy of the model on every rank, with gradients averaged by torch's DDP."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

from engine import comm

from .objective import Objective
from .shared_reduce import use_shared_memory
from .strategy import Strategy
from .wrappers import Transparent

_COMPRESSION_HOOKS = {
    "float16": default_hooks.fp16_compress_hook,
    "bfloat16": default_hooks.bf16_compress_hook,
}


class DDP(Transparent, DistributedDataParallel):
    """torch's DDP, through which the model's attributes can be read and written."""

    def __init__(self, module: nn.Module, **options: Any) -> None:
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        if renamed and "broadcast_buffers" in options:
            options["forward_sync_buffers"] = options.pop("broadcast_buffers")
        DistributedDataParallel.__init__(self, module, **options)
        self.become_transparent()


class Replicated(Strategy):
    """Data parallelism. `options` go to `DistributedDataParallel`."""

    name = "ddp"

    def __init__(
        self, *, compression: str = "", shared_memory: bool = True, **options: Any
    ) -> None:
        self._compression = compression
        self._shared_memory = shared_memory
        self._options = {"gradient_as_bucket_view": True, **options}

    def spread(self, model: nn.Module) -> nn.Module:
        if comm.get_world_size() == 1 or isinstance(model, DistributedDataParallel):
            return model
        # Without device_ids DDP leaves the inputs where they are, which suits CPUs, models that
        # span devices, and batches that the trainer has already moved.
        ddp = DDP(model, **self._options)
        if self._compression:
            ddp.register_comm_hook(ddp.process_group, _COMPRESSION_HOOKS[self._compression])
        elif self._shared_memory:
            use_shared_memory(ddp)
        return ddp

    def warm_up(self, model: nn.Module) -> None:
        for module in model.modules():
            if isinstance(module, DistributedDataParallel):
                _settle_buckets(module)

    @contextmanager
    def accumulating(self, objective: Objective) -> Iterator[None]:
        with ExitStack() as stack:
            for module in objective.modules:
                if hasattr(module, "no_sync"):
                    stack.enter_context(module.no_sync())
            yield

    @contextmanager
    def evaluation(self, model: nn.Module) -> Iterator[None]:
        # Each rank has BatchNorm statistics of its own, but a checkpoint's are rank 0's.
        own = [(buffer, buffer.clone()) for buffer in model.buffers()]
        if comm.get_world_size() > 1:
            for buffer, _ in own:
                shared = buffer.detach().clone(memory_format=torch.contiguous_format)
                dist.broadcast(shared, src=0)
                buffer.detach().copy_(shared)
        try:
            yield
        finally:
            for buffer, value in own:
                buffer.detach().copy_(value)


class _TouchEveryParameter(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, _: object) -> torch.Tensor:
        sums = [p.sum().float().cpu() for p in self.model.parameters() if p.requires_grad]
        return torch.stack(sums).sum()


def _settle_buckets(ddp: DistributedDataParallel) -> None:
    """Make DDP regroup its buckets now, in the same way in every launch.

    Left alone it does so after the first backward pass, so the first step after a resume would
    sum in another order. A stand-in for the model keeps buffers, random state and data untouched.
    """
    model = ddp.module
    if ddp.static_graph or any(getattr(module, "sparse", False) for module in model.modules()):
        return  # DDP would take the stand-in's graph, or its dense gradients, for the model's
    ddp.module = _TouchEveryParameter(model)
    try:
        ddp(None).backward()
    finally:
        ddp.module = model
    model.zero_grad()


def create_ddp_model(
    model: nn.Module, *, fp16_compression: bool = False, **kwargs: Any
) -> nn.Module:
    """Wrap `model` in DDP if there are several ranks. `kwargs` go to `DistributedDataParallel`.

    The result has no communication hook but that of `fp16_compression`, so you may add your own.
    """
    compression = "float16" if fp16_compression else ""
    return Replicated(compression=compression, shared_memory=False, **kwargs).prepare(model)
