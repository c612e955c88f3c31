"""Intercepts and inspects torch's operators and autograd graph.

torch has no public API for dispatch modes, operator schemas or the running autograd node.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._guards import active_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .storages import is_wrapper_subclass

_GET_DEVICE = torch.ops.prim.device.default


class OperatorMode(TorchDispatchMode):
    """A context that passes each operator on this thread's plain tensors to `run`."""

    supports_higher_order_operators = True

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper_subclass, types)):
            return NotImplemented  # the subclass dispatches again, on its inner tensors
        if func is _GET_DEVICE and types:
            return NotImplemented  # this frequent call goes straight to the fake tensor
        # DTensor infers shapes in a fake mode of its own.
        if func is _GET_DEVICE or active_fake_mode():
            return func(*args, **(kwargs or {}))
        return self.run(func, args, kwargs or {})


def without_dispatch_modes() -> AbstractContextManager[Any]:
    """A context in which operators run as if no `OperatorMode` had been entered."""
    return _disable_current_modes()


def forget_device_meshes() -> None:
    """Clear DTensor's caches, which would give a new mesh the process groups of an equal one."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import debug

        debug._clear_python_sharding_prop_cache()
        debug._clear_fast_path_sharding_prop_cache()


@contextmanager
def replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Replace a function of torch within the context, where no hook can intercept it."""
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def flatten_tensors(*values: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += flatten_tensors(*value)
    return found


def writes_in_place(operator: Any) -> bool:
    # Higher-order operators, such as `cond`, have no schema.
    return hasattr(operator, "_schema") and operator._schema.is_mutable


def result_types(operator: Any) -> list[str]:
    """What `operator` returns, such as `List[Tensor]` or `int`."""
    return [str(result.type) for result in operator._schema.returns]


def accumulating_gradient() -> bool:
    """Whether the backward pass is adding a gradient to a parameter's `.grad`."""
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def saved_for_backward(node: torch.autograd.graph.Node) -> list[torch.Tensor]:
    """The tensors that `node` has saved. Unlike `_saved_*`, `_raw_saved_*` recomputes nothing."""
    slots: list[Any] = []
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            try:
                saved = getattr(node, name)
            except RuntimeError:  # the backward pass has already freed them
                continue
            slots += saved if isinstance(saved, tuple) else [saved]
    return flatten_tensors(*(getattr(slot, "data", None) for slot in slots))
