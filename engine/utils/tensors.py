"""Functions on the tensors in nested data, such as batches and state dicts."""

import dataclasses
import hashlib
import inspect
import operator
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from .containers import attributes_of, is_container, is_mutable, is_record, items_of, rebuilt
from .layouts import is_expanded, is_strided

_LEAVES = (str, bytes, int, float, type(None))
_DEEPEST = 32  # objects within objects; a linked list would exceed the recursion limit


def map_tensors(
    function: Callable[[torch.Tensor], Any],
    data: Any,
    other: Callable[[Any], Any] = lambda x: x,
    *,
    is_opaque: Callable[[Any], bool] = lambda _: False,
) -> Any:
    """Return a copy of `data`, of the same types, with `function` applied to each tensor.

    Args:
        data: nested collections, data classes, attrs classes and namespaces, with their attributes.
            The `batch_sizes` of a `PackedSequence` are skipped, because they must stay on the CPU.
        other: applied to objects of other types than those, except strings, numbers and None. If
            it returns the object itself, that is copied only if a tensor in it changes.
        is_opaque: selects containers and objects to pass to `other` without looking inside.
    """
    return _Walk(function, other, is_opaque).visit(data)


@dataclasses.dataclass
class _Walk:
    """One call of `map_tensors`. A `depth` counts the objects of other types around a value."""

    function: Callable[[torch.Tensor], Any]
    other: Callable[[Any], Any]
    is_opaque: Callable[[Any], bool]
    seen: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    found: int = 0  # tensors and opaque objects

    def visit(self, data: Any, depth: int = 0) -> Any:
        if isinstance(data, torch.Tensor):
            self.found += 1
            return self.function(data)
        if isinstance(data, _LEAVES):
            return data
        if self.is_opaque(data):
            self.found += 1
            return self.other(data)
        if type(data) in (list, tuple) and not depth:
            return type(data)([self.visit(item) for item in data])
        if type(data) is dict and not depth:
            return {key: self.visit(value) for key, value in data.items()}
        if id(data) not in self.seen:  # objects may form cycles; holding one keeps its id unique
            self.seen[id(data)] = data, data
            self.seen[id(data)] = data, self._visit_object(data, depth)
        return self.seen[id(data)][1]

    def _visit_object(self, data: Any, depth: int) -> Any:
        if isinstance(data, PackedSequence):
            return type(data)(*(t if t is data.batch_sizes else self.visit(t) for t in data))
        if not is_container(data):
            if (result := self.other(data)) is not data or depth == _DEEPEST or not is_record(data):
                return result
            depth += 1
        items, attributes = items_of(data), attributes_of(data)
        found = self.found
        mapped = {key: self.visit(item, depth) for key, item in items.items()}
        # An attribute that is also an item, as in transformers' ModelOutput, stays one.
        twins = {id(item): mapped[key] for key, item in items.items()}
        fields = {
            name: twins[id(value)] if id(value) in twins else self.visit(value, depth)
            for name, value in attributes.items()
        }
        if isinstance(data, Mapping) and not (items or depth or self.found > found):
            # It may compute its values on access, and then only a dict can hold other ones.
            values = dict(data)
            if (changed := self.visit(values, 1)) is not values:
                return changed
        old, new = [*items.values(), *attributes.values()], [*mapped.values(), *fields.values()]
        if all(map(operator.is_, old, new)) and (depth or not is_mutable(data)):
            return data
        return rebuilt(data, mapped, fields)


def tensors_in(data: Any) -> list[torch.Tensor]:
    """Return the tensors in nested `data`."""
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, data)
    return found


def digest(data: Any) -> bytes:
    """Return a hash of the values in nested `data`."""
    hashed = hashlib.sha1(usedforsecurity=False)

    def describe(tensor: torch.Tensor) -> str:
        parts = [tensor.detach().cpu()]
        if tensor.layout != torch.strided:
            entries = parts[0].to_sparse().coalesce()
            parts = [entries.indices(), entries.values()]
        for part in parts:
            part = part.dequantize() if part.is_quantized else part
            # Not `torch.empty`, whose result is a fake tensor in a memory prediction.
            if values := bytearray(part.nbytes):
                torch.frombuffer(values, dtype=part.dtype).view(part.shape).copy_(part)
                hashed.update(values)
        return f"{tensor.dtype}{tensor.shape}"

    hashed.update(pickle.dumps(map_tensors(describe, data)))
    return hashed.digest()


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor` in pinned memory if torch can pin it, which excludes an expanded one."""
    can_pin = tensor.is_cpu and is_strided(tensor) and not is_expanded(tensor)
    return tensor.pin_memory() if can_pin else tensor


def detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a model's output, which the next replay of a CUDA graph would overwrite."""
    return tensor.detach().clone()


def to_device(data: Any, device: torch.device | str, *, pin: bool = False) -> Any:
    """Move every tensor in `data`, and every object that has a `to` method, to `device`.

    An object that defines `to` moves itself, and so may keep lengths on the CPU; a mapping does
    not. With `pin`, a tensor goes through pinned memory, so that its copy to a GPU is asynchronous.
    """
    device = torch.device(device)
    is_flat = type(data) in (list, tuple)
    if is_flat and all(type(t) is torch.Tensor and t.device == device for t in data):
        return data[:]  # the usual batch on a CPU; the general walk costs 2% of a tiny step
    # Only a copy towards a GPU is safe to use before it has finished.
    non_blocking = device.type == "cuda"
    copies: dict[torch.Tensor, torch.Tensor] = {}  # a tensor that occurs twice stays one tensor

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if tensor not in copies:
            # MPS has no doubles, and collating Python floats makes them.
            is_too_wide = device.type == "mps" and tensor.dtype == torch.float64
            source = tensor.float() if is_too_wide else pinned(tensor) if pin else tensor
            copies[tensor] = source.to(device, non_blocking=non_blocking)
        return copies[tensor]

    def move_object(item: Any) -> Any:
        if not _moves_itself(item):
            return item
        can_overlap = non_blocking and inspect.ismethod(item.to)
        can_overlap = can_overlap and "non_blocking" in inspect.signature(item.to).parameters
        moved = item.to(device, non_blocking=True) if can_overlap else item.to(device)
        return item if moved is None else moved  # it has moved in place

    return map_tensors(move, data, move_object, is_opaque=_moves_itself)


def _moves_itself(item: Any) -> bool:
    if type(item) in (list, tuple, dict) or isinstance(item, Mapping | PackedSequence | type):
        return False  # transformers' `BatchEncoding.to` would change the user's batch
    if dataclasses.is_dataclass(item) or hasattr(type(item), "_fields"):
        # An inherited `to` may not move the fields that a subclass adds.
        return inspect.isfunction(vars(type(item)).get("to"))
    return callable(getattr(item, "to", None))
