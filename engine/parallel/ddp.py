"""A whole copy of the model on every rank, with gradients averaged by torch's DDP."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from engine import comm
from engine.utils import preserved_random_state

from .buffers import preserved_buffers, shared_buffers
from .materialising import from_rank_0
from .objective import Losses, Objective
from .optimizer_state import parameters_of
from .shared_reduce import use_shared_memory
from .strategy import StepPrecision, Strategy
from .wrappers import Transparent, mixed_class

_COMPRESSION_HOOKS = {
    "float16": default_hooks.fp16_compress_hook,
    "bfloat16": default_hooks.bf16_compress_hook,
}


class Replicated(Strategy):
    """Data parallelism.

    Args:
        compression: the type in which gradients are sent.
        shared_memory: let CPU ranks of one machine average their gradients there.
        wrapper: a class like torch's DDP, which keeps the model as its `module`.
        options: for the wrapper.
    """

    name = "ddp"

    def __init__(
        self,
        *,
        compression: str = "",
        shared_memory: bool = True,
        wrapper: type = DistributedDataParallel,
        **options: Any,
    ) -> None:
        self._compression = compression
        self._shared_memory = shared_memory
        self._wrapper = wrapper
        self._options = {"gradient_as_bucket_view": True, **options}
        self._has_objectives = False
        self._networks: WeakKeyDictionary[Optimizer, nn.Module] = WeakKeyDictionary()
        self._unsettled: WeakSet[nn.Module] = WeakSet()

    def spread(self, model: nn.Module) -> nn.Module:
        if comm.get_world_size() == 1 or _wrappers_in(model):
            return model
        if not hasattr(model, "objectives"):
            return self._wrap(model)
        # Frozen helpers, such as a target network, must start alike too.
        for tensor in (*model.parameters(), *model.buffers()):
            from_rank_0(tensor, tensor.device)
        self._has_objectives = True
        return model

    def _wrap(self, model: nn.Module, **options: Any) -> nn.Module:
        options = self._options | options
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        if renamed and "broadcast_buffers" in options:
            options["forward_sync_buffers"] = options.pop("broadcast_buffers")
        # Without device_ids DDP leaves the inputs where they are, which suits CPUs, models that
        # span devices, and batches that the trainer has already moved.
        ddp = mixed_class(Transparent, self._wrapper)(model, **options)
        if self._compression:
            ddp.register_comm_hook(ddp.process_group, _COMPRESSION_HOOKS[self._compression])
        elif self._shared_memory and isinstance(ddp, DistributedDataParallel):
            use_shared_memory(ddp)
        ddp.become_transparent()
        return ddp

    def averages(self, objective: Objective) -> bool:
        modules = nn.ModuleList(objective.modules)
        reduced = modules if self._has_objectives else nn.ModuleList(_wrappers_in(modules))
        trained = {p for p in parameters_of(objective.optimizer) if p.requires_grad}
        return comm.get_world_size() == 1 or trained <= set(reduced.parameters())

    def warm_up(self, model: nn.Module) -> None:
        """Make DDP regroup its buckets before the first step, in the same way in every launch.

        Left alone it does so after the first backward pass, so the first step after a resume would
        sum in another order.
        """
        for ddp in _wrappers_in(model):
            if ddp.static_graph or any(getattr(m, "sparse", False) is True for m in ddp.modules()):
                self._unsettled.add(ddp)  # DDP would take a stand-in's graph for the model's
            else:
                _settle_with_stand_in(ddp)

    def forward_backward(
        self, objective: Objective, micro_batches: Sequence[Any], precision: StepPrecision
    ) -> Losses:
        if self._has_objectives:
            objective = self._reduced(objective)
        if self._unsettled:
            self._rehearse(objective, micro_batches[0], precision)
        return super().forward_backward(objective, micro_batches, precision)

    def _reduced(self, objective: Objective) -> Objective:
        """`objective`, with its loss computed as the forward pass of a DDP around its networks.

        The model itself stays bare. So a network may be called twice, by any method, or by another
        objective, and its gradients are still reduced exactly once: when they are wanted.
        """
        if objective.optimizer not in self._networks:
            # The ranks are in step already, and after a resume their buffers rightly differ.
            networks = self._wrap(_Networks(objective.modules), init_sync=False)
            self._networks[objective.optimizer] = networks
            self.warm_up(networks)
        ddp = self._networks[objective.optimizer]
        return dataclasses.replace(
            objective, loss=lambda batch: ddp(objective.loss, batch), modules=[ddp]
        )

    def _rehearse(self, objective: Objective, batch: Any, precision: StepPrecision) -> None:
        """Settle the buckets with real passes that leave no trace in buffers or random state."""
        modules = nn.ModuleList(objective.modules)
        if unsettled := [ddp for ddp in _wrappers_in(modules) if ddp in self._unsettled]:
            self._unsettled -= unsettled
            with preserved_buffers(modules), preserved_random_state():
                for _ in range(2):  # a static graph is recorded first, and regrouped afterwards
                    super().forward_backward(objective, [batch], precision)
                    modules.zero_grad()

    @contextmanager
    def accumulating(self, objective: Objective) -> Iterator[None]:
        with ExitStack() as stack:
            for module in objective.modules:
                stack.enter_context(getattr(module, "no_sync", nullcontext)())
            yield

    def evaluation(self, model: nn.Module) -> AbstractContextManager[None]:
        return shared_buffers(model)


class _Networks(nn.ModuleList):
    def forward(self, loss: Callable[[Any], Any], batch: Any) -> Any:
        return loss(batch)


class _TouchEveryParameter(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, _: object) -> torch.Tensor:
        sums = [p.sum().float().cpu() for p in self.model.parameters() if p.requires_grad]
        return torch.stack(sums).sum()


def _wrappers_in(model: nn.Module) -> list[DistributedDataParallel]:
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def _settle_with_stand_in(ddp: DistributedDataParallel) -> None:
    """A backward pass that keeps buffers, random state and data untouched."""
    model = ddp.module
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
