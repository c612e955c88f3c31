"""Passes through DDP that are no part of training: a warm-up, and one that only averages.

DDP rebuilds its buckets after its first backward pass, which changes the order in which gradients
are summed. Without a warm-up, the first step after a resume would differ from the unbroken run's.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.parallel import DistributedDataParallel

from engine.utils import preserved_random_state

from .buffers import preserved_buffers
from .sparse import sparse_embeddings
from .wrappers import Transparent


@dataclass
class _CommHook:
    state: Any
    hook: Callable[[Any, dist.GradBucket], torch.futures.Future[torch.Tensor]]
    enabled: bool = True

    def run(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        return self.hook(self.state, bucket) if self.enabled else noop_hook(None, bucket)


class WarmableDDP(Transparent):
    """A mix-in for DDP whose communication hook, which may have state, skips the warm-up."""

    def register_comm_hook(self, state: Any, hook: Any) -> None:
        wrapped = _CommHook(state, hook)
        super().register_comm_hook(wrapped, _CommHook.run)  # type: ignore[misc]
        vars(self)["_wrapped_comm_hook"] = wrapped


def needs_real_batch(ddp: DistributedDataParallel) -> bool:
    """Return whether DDP would mistake a dummy pass for the model's own graph."""
    return ddp.static_graph or bool(sparse_embeddings(ddp))


def warm_up_with_dummy_pass(ddp: DistributedDataParallel, reduced: Iterable[torch.Tensor]) -> None:
    """Run a backward pass through the sum of the parameters. The model itself is not called.

    Args:
        reduced: the parameters that its reducer has, even if they are frozen for now.
    """
    with unfrozen(reduced), _comm_hooks_disabled(ddp):
        _pass_through(ddp, _SumOfParameters(ddp.module))
    ddp.module.zero_grad()


def average_present_gradients(ddp: DistributedDataParallel) -> None:
    """Average the gradients that passes under `no_sync` have left, with a pass that adds none."""
    _pass_through(ddp, _NoGradients(ddp.module))


def _pass_through(ddp: DistributedDataParallel, stand_in: nn.Module) -> None:
    """Run a synchronized forward and backward pass of `stand_in`, in the place of the model."""
    model, synchronizes = ddp.module, ddp.require_backward_grad_sync
    ddp.module, ddp.require_backward_grad_sync = stand_in, True
    ddp.require_forward_param_sync = False  # it broadcasts no buffers; the pass sets this again
    try:
        with _gradient_hooks_disabled(ddp):
            ddp.forward(None).backward()  # calling `ddp` would run the hooks on the wrapper
    finally:
        ddp.module, ddp.require_backward_grad_sync = model, synchronizes


@contextmanager
def unfrozen(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Make `parameters` require a gradient in the block."""
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def warm_up_with_real_batch(model: nn.Module, forward_backward: Callable[[], object]) -> None:
    """Run real passes, and restore the buffers and the random state afterwards."""
    with (
        preserved_buffers(model),
        preserved_random_state(),
        _gradient_hooks_disabled(model),
        _comm_hooks_disabled(model),
    ):
        for _ in range(2):  # a static graph is recorded in the first, and rebuilt in the second
            forward_backward()
            model.zero_grad()


class _SumOfParameters(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, _: object) -> torch.Tensor:
        sums = [p.sum().real.float().cpu() for p in self.model.parameters() if p.requires_grad]
        return torch.stack(sums).sum()


class _NoGradients(_SumOfParameters):
    """Its backward pass reaches the parameters that have a gradient, and gives them nothing."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, *parameters: torch.Tensor) -> torch.Tensor:
            return torch.zeros((), device="cpu")

        @staticmethod
        def backward(context: Any, *_: torch.Tensor) -> tuple[None, ...]:
            return (None,) * len(context.needs_input_grad)

    def forward(self, _: object) -> torch.Tensor:
        return self.Function.apply(*(p for p in self.model.parameters() if p.grad is not None))


@contextmanager
def _comm_hooks_disabled(model: nn.Module) -> Iterator[None]:
    hooks = [hook for m in model.modules() if (hook := vars(m).get("_wrapped_comm_hook"))]
    for hook in hooks:
        hook.enabled = False
    try:
        yield
    finally:
        for hook in hooks:
            hook.enabled = True


@contextmanager
def _gradient_hooks_disabled(model: nn.Module) -> Iterator[None]:
    """Keep the gradient hooks of parameters and modules from running in the block.

    torch has no public way to list hooks, so this empties the dicts that hold them.
    """
    tables = [
        table
        for parameter in model.parameters()
        for table in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks)
    ]
    tables += [t for m in model.modules() for t in (m._backward_hooks, m._backward_pre_hooks)]
    saved = [(table, dict(table)) for table in tables if table]
    for table, _ in saved:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)
