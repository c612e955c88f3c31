"""Gives FSDP one process's gradients: sparse ones, unused ones and those that it does not shard."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from engine.utils.tensors import tensors_in

from .materialize import direct_tensors
from .shards import is_dtensor
from .unused import average_gradient, used_on_any_rank

REDUCES_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # from torch 2.13


class GradientTracker:
    """Notes which parameters get a gradient, since FSDP reduces zeros for the others.

    Without those zeros, ranks that use different parameters would add up unrelated gradients.

    Attributes:
        replicated: the parameters that FSDP does not shard.
        group: the ranks over which their gradients are averaged; None for all.
    """

    def __init__(self) -> None:
        self.replicated: set[nn.Parameter] = set()
        self.group: dist.ProcessGroup | None = None
        # Whether each sharded or replicated parameter was used. None is one without a hook yet.
        self._used: dict[nn.Parameter, bool | None] = {}

    def __contains__(self, parameter: nn.Parameter) -> bool:
        return parameter in self._used

    def add_unit(self, unit: Any) -> None:
        """Call this once `unit` is sharded, which is after the units inside it."""
        gathered: list[torch.Tensor] = []
        if REDUCES_UNUSED:
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        else:
            _start_gradients_at_zero(unit, gathered)
        self._track(unit, {p for p in unit.parameters() if p not in self._used}, gathered)

    def add_replicated(self, model: nn.Module, parameters: set[nn.Parameter]) -> None:
        """Average these `parameters` of a model whose other ones the user has sharded, if any."""
        self.replicated |= parameters
        # FSDP never swaps these, so their hooks need not wait for a call of the whole model.
        self._track(model, parameters, [])()

    def _track(
        self, unit: nn.Module, parameters: set[nn.Parameter], gathered: list[torch.Tensor]
    ) -> Callable[[], None]:
        """Hook the trained `parameters` when `unit` is called, or when the result is."""
        places = {
            tensor: (module, name)
            for module in unit.modules()
            for name, tensor in direct_tensors(module).items()
            if isinstance(tensor, nn.Parameter) and tensor in parameters
        }
        self._used |= dict.fromkeys(places)

        @torch.compiler.disable
        def add_hooks(*_: object) -> None:
            """In a forward pass the modules hold the gathered parameters, which FSDP reuses."""
            for parameter, place in list(places.items()):
                if (whole := getattr(*place)).requires_grad:
                    self._watch(parameter, whole)
                    gathered.extend([] if parameter in self.replicated else [whole])
                    del places[parameter]

        unit.register_forward_pre_hook(add_hooks)
        return add_hooks

    def _watch(self, parameter: nn.Parameter, whole: torch.Tensor) -> None:
        def note(whole: torch.Tensor) -> None:
            self._used[parameter] = True
            if whole.grad is not None and whole.grad.is_sparse:  # FSDP takes only dense ones
                whole.grad = whole.grad.to_dense()

        self._used[parameter] = False
        whole.register_post_accumulate_grad_hook(note)

    def finish(self) -> None:
        """Average the replicated gradients, and drop those that no rank has computed.

        All ranks call this after the backward passes. A second call does nothing.
        """
        if not any(self._used.values()):
            return
        trained = [parameter for parameter in self._used if parameter.requires_grad]
        own = [self._used[p] is not False and p.grad is not None for p in trained]
        self._used = {p: None if used is None else False for p, used in self._used.items()}
        count, pending = dist.get_world_size(self.group), []
        for parameter, used in zip(trained, used_on_any_rank(own, not all(own)), strict=True):
            if not (used and parameter.numel()):
                parameter.grad = None
            elif parameter in self.replicated:
                _match_placements(parameter)
                pending.append(average_gradient(parameter, count, self.group))
        for work in pending:
            work.wait()


def _match_placements(parameter: Any) -> None:
    """The gradient of a `DTensor` may be a partial sum, or be whole where the parameter is not."""
    if is_dtensor(parameter.grad) and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)


def _start_gradients_at_zero(unit: nn.Module, parameters: list[torch.Tensor]) -> None:
    """Give each of `parameters` a gradient when the backward pass reaches `unit`."""

    def fill(_: torch.Tensor) -> None:
        for parameter in parameters:
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    @torch.compiler.disable
    def add_hooks(_: nn.Module, inputs: Any, outputs: Any) -> None:
        for output in tensors_in(outputs):
            if output.grad_fn:
                output.register_hook(fill)

    unit.register_forward_hook(add_hooks)
