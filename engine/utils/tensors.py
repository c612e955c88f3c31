"""Reaching the tensors inside batches and states, whatever their nesting."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch

_LEAVES = (str, bytes, int, float, type(None))


def map_tensors(
    function: Callable[[torch.Tensor], Any], data: Any, other: Callable[[Any], Any] = lambda x: x
) -> Any:
    """A copy of `data` with `function` applied to each tensor, and `other` to unknown objects."""
    if isinstance(data, torch.Tensor):
        return function(data)
    if isinstance(data, _LEAVES):
        return data
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        return type(data)(*[map_tensors(function, item, other) for item in data])
    if type(data) in (list, tuple):
        return type(data)([map_tensors(function, item, other) for item in data])
    if isinstance(data, Mapping):
        # Copying keeps a subclass and its attributes, such as a state dict's _metadata.
        mapped = copy.copy(data) if isinstance(data, MutableMapping) else {}
        for key, value in data.items():
            mapped[key] = map_tensors(function, value, other)
        return mapped
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            value = map_tensors(function, getattr(data, field.name), other)
            object.__setattr__(record, field.name, value)
        return record
    return other(data)


def tensors_in(data: Any) -> list[torch.Tensor]:
    """The tensors inside `data`."""
    found: list[torch.Tensor] = []
    map_tensors(found.append, data)
    return found


def to_device(data: Any, device: torch.device | str, *, pin: bool = False) -> Any:
    """Move every tensor in `data`, and every object that has a `to` method, to `device`.

    With `pin`, a tensor goes through pinned memory, so that its copy to a GPU is asynchronous.
    """
    device = torch.device(device)
    # Only a copy towards a GPU is safe to use before it has finished.
    non_blocking = device.type == "cuda"

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if device.type == "mps" and tensor.dtype == torch.float64:
            tensor = tensor.float()  # MPS has no doubles, and collating Python floats makes them
        if pin and tensor.is_cpu and not tensor.is_sparse:
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=non_blocking)

    return map_tensors(move, data, lambda item: item.to(device) if hasattr(item, "to") else item)
