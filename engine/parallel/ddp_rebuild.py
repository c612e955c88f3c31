"""Making DDP follow parameters that are frozen or unfrozen after it was built.

Its reducer has the parameters that required a gradient at that time. It would never average the
gradient of an unfrozen one, and would wait for that of a frozen one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from engine.utils import InputError

from .ddp_warm_up import needs_real_batch, warm_up_with_dummy_pass
from .shared_reduce import use_shared_memory


class ReducerUpdater:
    """A forward pre-hook that gives a DDP wrapper a new reducer when `requires_grad` changes.

    The wrapper itself stays, since the user and the trainer hold it.

    Attributes:
        shared_memory: the wrapper's communication hook is that of `use_shared_memory`.
    """

    def __init__(self) -> None:
        self.shared_memory = False
        self._parameters: list[nn.Parameter] = []
        self._flags: list[bool] | None = []
        self._update_eagerly: Callable[..., None] = ReducerUpdater.update

    def __reduce__(self) -> tuple[Any, ...]:
        return ReducerUpdater, ()  # in a copy of the wrapper it has no parameters to follow

    @classmethod
    def of(cls, ddp: Any, is_new: bool = False) -> "ReducerUpdater":
        """Return the hook of `ddp`, which gets one if it has none.

        Args:
            is_new: `ddp` was built just now. Otherwise it is unknown what its reducer has, so the
                first `update` builds another.
        """
        updater = vars(ddp).get("_reducer_updater") or cls()
        if not updater._parameters:
            updater._parameters = list(ddp.parameters())
            is_known = is_new or not _can_rebuild(ddp)
            updater._flags = [p.requires_grad for p in updater._parameters] if is_known else None
            updater._update_eagerly = torch.compiler.disable(cls.update)
        if "_reducer_updater" not in vars(ddp):
            vars(ddp)["_reducer_updater"] = updater
            ddp.register_forward_pre_hook(updater)
        return updater

    def __call__(self, ddp: Any, inputs: Any) -> None:
        if torch.is_grad_enabled() and (torch.compiler.is_compiling() or self.is_outdated):
            self._update_eagerly(self, ddp)

    @property
    def reduced(self) -> list[nn.Parameter]:
        """The parameters that the reducer has."""
        return [p for p, flag in zip(self._parameters, self._flags or (), strict=False) if flag]

    @property
    def is_outdated(self) -> bool:
        """A wholly frozen network, such as a GAN's critic in the generator's turn, is not."""
        flags = [parameter.requires_grad for parameter in self._parameters]
        return flags != self._flags and any(flags)

    def update(self, ddp: Any) -> None:
        """Rebuild the reducer if it is outdated. All ranks must call this."""
        if not self.is_outdated:
            return
        if not _can_rebuild(ddp):
            raise InputError(
                f"Parameters were frozen or unfrozen, which this {type(ddp).__name__} cannot "
                "follow. Use torch's DDP, without mixed_precision, delayed all-reduce or the "
                "Python reducer."
            )
        self._flags = [parameter.requires_grad for parameter in self._parameters]
        accumulated = [(p, p.grad) for p in self._parameters if p.grad is not None]
        ddp.zero_grad()
        self._rebuild(ddp)
        if not needs_real_batch(ddp):
            warm_up_with_dummy_pass(ddp, self.reduced)
        for parameter, gradient in accumulated:
            parameter.grad = gradient

    def _rebuild(self, ddp: Any) -> None:
        """Do what DDP's `__setstate__` does, for any process group and with the hooks."""
        ddp._remove_autograd_hooks()
        ddp.reducer = ddp.logger = None  # this frees the old buckets first
        hooks = list(ddp._comm_hooks)
        ddp._comm_hooks.clear()
        if self.shared_memory:  # it has room only for the old parameters
            hooks = []
            vars(ddp).pop("_wrapped_comm_hook", None)
        parameters, is_sparse = ddp._build_params_for_reducer()
        names = ddp._build_debug_param_to_name_mapping(parameters)
        ddp._ddp_init_helper(parameters, is_sparse, names, ddp.static_graph)
        if ddp.static_graph:
            ddp.static_graph = False
            ddp._set_static_graph()
        for hook, state in hooks:
            DistributedDataParallel.register_comm_hook(ddp, state, hook)
        if self.shared_memory:
            use_shared_memory(ddp)


def _can_rebuild(ddp: Any) -> bool:
    return isinstance(ddp, DistributedDataParallel) and not (
        ddp.mixed_precision or ddp._delay_all_reduce_params or ddp._use_python_reducer
    )
