"""Gives FSDP one process's gradients: sparse ones, unused ones and those that it does not shard."""

import functools
from typing import Any

import torch
from torch import nn

from engine import comm

from .materialize import direct_tensors
from .shards import is_dtensor
from .unused import average_gradient, used_on_any_rank

Place = tuple[nn.Module, str]


class GradientTracker:
    """Notes which parameters get a gradient, since FSDP reduces zeros for the others.

    Without those zeros, ranks that use different parameters would add up unrelated gradients.
    """

    def __init__(self) -> None:
        self._indices: dict[nn.Parameter, int] = {}  # of the sharded and the replicated parameters
        self._used: list[bool] = []

    @property
    def replicated(self) -> list[nn.Parameter]:
        """The parameters that FSDP does not shard."""
        return [parameter for parameter in self._indices if not is_dtensor(parameter)]

    def add_unit(self, unit: Any) -> None:
        """Call this once `unit` is sharded, which is after the units inside it."""
        if hasattr(unit, "set_reduce_scatter_unused_params"):  # older versions of torch lack it
            unit.set_reduce_scatter_unused_params(True, recurse=False)
        unwatched: dict[int, Place] = {}
        for module in unit.modules():
            for name, tensor in direct_tensors(module).items():
                if isinstance(tensor, nn.Parameter) and tensor not in self._indices:
                    unwatched[self._indices.setdefault(tensor, len(self._indices))] = module, name
        self._used = [False] * len(self._indices)

        @torch.compiler.disable
        def watch(*_: object) -> None:
            """In a forward pass the modules hold the gathered parameters, which FSDP reuses."""
            for index, place in list(unwatched.items()):
                if (whole := getattr(*place)).requires_grad:
                    whole.register_post_accumulate_grad_hook(functools.partial(self._note, index))
                    del unwatched[index]

        unit.register_forward_pre_hook(watch)

    def _note(self, index: int, whole: Any) -> None:
        self._used[index] = True
        if whole.grad is not None and whole.grad.is_sparse:  # FSDP takes only dense ones
            whole.grad = whole.grad.to_dense()

    def finish(self) -> None:
        """Average the replicated gradients, and drop those that no rank has computed."""
        if not self._indices:
            return
        trained = {p: index for p, index in self._indices.items() if p.requires_grad}
        used = used_on_any_rank(self._used, not all(self._used[i] for i in trained.values()))
        self._used = [False] * len(self._used)
        for parameter, index in trained.items():
            if not (used[index] and parameter.numel()):
                parameter.grad = None
            elif not is_dtensor(parameter):
                average_gradient(parameter, comm.get_world_size()).wait()
