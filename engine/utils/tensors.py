"""Functions on the tensors in nested data, such as batches and state dicts."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_LEAVES = (str, bytes, int, float, type(None))


def map_tensors(
    function: Callable[[torch.Tensor], Any],
    data: Any,
    other: Callable[[Any], Any] = lambda x: x,
    *,
    is_opaque: Callable[[Any], bool] = lambda _: False,
) -> Any:
    """Return a copy of `data` with `function` applied to each tensor.

    Args:
        data: nested lists, tuples, mappings and data classes. The `batch_sizes` of a
            `PackedSequence` are skipped, because they must stay on the CPU.
        other: applied to objects of other types, except strings, numbers and None.
        is_opaque: selects named tuples and data classes to pass to `other` whole.
    """
    if isinstance(data, torch.Tensor):
        return function(data)
    if isinstance(data, _LEAVES):
        return data

    def visit(item: Any) -> Any:
        return map_tensors(function, item, other, is_opaque=is_opaque)

    if type(data) in (list, tuple):
        return type(data)([visit(item) for item in data])
    if isinstance(data, PackedSequence):
        return type(data)(*(item if item is data.batch_sizes else visit(item) for item in data))
    if isinstance(data, Mapping):
        # Copying keeps a subclass and its attributes, such as a state dict's _metadata.
        mapped = copy.copy(data) if isinstance(data, MutableMapping) else {}
        for key, value in data.items():
            mapped[key] = visit(value)
        return mapped
    if is_opaque(data):
        return other(data)
    if isinstance(data, tuple) and hasattr(data, "_fields"):
        return type(data)(*map(visit, data))
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        record = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(record, field.name, visit(getattr(data, field.name)))
        return record
    return other(data)


def tensors_in(data: Any) -> list[torch.Tensor]:
    """Return the tensors in nested `data`."""
    found: list[torch.Tensor] = []
    map_tensors(found.append, data)
    return found


def detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a model's output, which the next replay of a CUDA graph would overwrite."""
    return tensor.detach().clone()


def to_device(data: Any, device: torch.device | str, *, pin: bool = False) -> Any:
    """Move every tensor in `data`, and every object that has a `to` method, to `device`.

    A named tuple or a data class that defines `to` moves itself, and so may keep lengths on the
    CPU. With `pin`, a tensor goes through pinned memory, so that its copy to a GPU is asynchronous.
    """
    device = torch.device(device)
    if type(data) is list and all(type(t) is torch.Tensor and t.device == device for t in data):
        return data.copy()  # the usual batch on a CPU; the general walk costs 2% of a tiny step
    # Only a copy towards a GPU is safe to use before it has finished.
    non_blocking = device.type == "cuda"

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if device.type == "mps" and tensor.dtype == torch.float64:
            tensor = tensor.float()  # MPS has no doubles, and collating Python floats makes them
        if pin and tensor.is_cpu and not tensor.is_sparse:
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=non_blocking)

    def move_object(item: Any) -> Any:
        if not callable(getattr(item, "to", None)):
            return item
        can_overlap = non_blocking and inspect.ismethod(item.to)
        can_overlap = can_overlap and "non_blocking" in inspect.signature(item.to).parameters
        moved = item.to(device, non_blocking=True) if can_overlap else item.to(device)
        return item if moved is None else moved  # it has moved in place

    return map_tensors(move, data, move_object, is_opaque=_defines_to)


def _defines_to(record: Any) -> bool:
    """Ignore an inherited `to`, which may not move the fields that a subclass adds."""
    return inspect.isfunction(vars(type(record)).get("to"))
