"""Seeing torch's operators as they run, for which torch has only private names."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._guards import active_fake_mode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .holdings import wraps_tensors

_DEVICE_QUERY = torch.ops.prim.device.default


class OperatorMode(TorchDispatchMode):
    """While it is entered, each operator on this thread's plain tensors goes through `run`."""

    supports_higher_order_operators = True

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(wraps_tensors, types)):
            return NotImplemented  # it comes back as operators on the tensors inside
        if func is _DEVICE_QUERY or active_fake_mode():  # as when DTensor works out a shape
            return func(*args, **(kwargs or {}))
        return self.run(func, args, kwargs or {})


def unobserved() -> AbstractContextManager[Any]:
    """A context in which operators run as if no `OperatorMode` had been entered."""
    return _disable_current_modes()


def tensors_among(*values: Any) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_among(*value)
    return found


def writes_in_place(operator: Any) -> bool:
    return hasattr(operator, "_schema") and operator._schema.is_mutable


def result_types(operator: Any) -> list[str]:
    """What `operator` returns, such as `List[Tensor]` or `int`."""
    return [str(result.type) for result in operator._schema.returns]


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def accumulating_gradient() -> bool:
    """Whether the backward pass is handing a gradient to its parameter."""
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def saved_for_backward(node: torch.autograd.graph.Node) -> list[torch.Tensor]:
    """The tensors that `node` keeps. Unlike unpacking them, this never recomputes one."""
    slots: list[Any] = []
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            try:
                saved = getattr(node, name)
            except RuntimeError:  # the backward pass has been here, and has freed them
                continue
            slots += saved if isinstance(saved, tuple) else [saved]
    return tensors_among(*(getattr(slot, "data", None) for slot in slots))
