"""Gives FSDP one process's gradients: sparse ones, unused ones and those that it does not shard."""

from typing import Any

import torch
from torch import nn

from engine import comm
from engine.utils.tensors import tensors_in

from .materialize import direct_tensors
from .shards import is_dtensor
from .unused import average_gradient, used_on_any_rank


class GradientTracker:
    """Notes which parameters get a gradient, since FSDP reduces zeros for the others.

    Without those zeros, ranks that use different parameters would add up unrelated gradients.
    """

    def __init__(self) -> None:
        # Whether each sharded or replicated parameter was used. None is one without a hook yet.
        self._used: dict[nn.Parameter, bool | None] = {}

    @property
    def replicated(self) -> list[nn.Parameter]:
        """The parameters that FSDP does not shard."""
        return [parameter for parameter in self._used if not is_dtensor(parameter)]

    def add_unit(self, unit: Any) -> None:
        """Call this once `unit` is sharded, which is after the units inside it."""
        gathered: list[torch.Tensor] = []
        if hasattr(unit, "set_reduce_scatter_unused_params"):  # from torch 2.13
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        else:
            _start_gradients_at_zero(unit, gathered)
        places = {
            tensor: (module, name)
            for module in unit.modules()
            for name, tensor in direct_tensors(module).items()
            if isinstance(tensor, nn.Parameter) and tensor not in self._used
        }
        self._used |= dict.fromkeys(places)

        @torch.compiler.disable
        def add_hooks(*_: object) -> None:
            """In a forward pass the modules hold the gathered parameters, which FSDP reuses."""
            for parameter, place in list(places.items()):
                if (whole := getattr(*place)).requires_grad:
                    self._watch(parameter, whole)
                    gathered.extend([whole] if is_dtensor(parameter) else [])
                    del places[parameter]

        unit.register_forward_pre_hook(add_hooks)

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
        for parameter, used in zip(trained, used_on_any_rank(own, not all(own)), strict=True):
            if not (used and parameter.numel()):
                parameter.grad = None
            elif not is_dtensor(parameter):
                average_gradient(parameter, comm.get_world_size()).wait()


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
