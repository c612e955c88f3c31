"""Finds the state that a sampler or a data set keeps without a `state_dict`."""

import functools
import logging
import pickle
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn

from .generators import GLOBALS, KINDS, State, state_of, with_state

_DEEPEST, _MOST_OBJECTS, _MOST_ITEMS = 16, 1000, 64
_MOST_NUMBERS = 2_000_000
_OPAQUE = (type, types.ModuleType, logging.Logger, str, int, float)
_ARRAYS = (torch.Tensor, np.ndarray)
_SEQUENCES = (list, tuple, deque)


def parts_of(root: Any, only_stages: bool = False, with_arrays: bool = False) -> dict[str, Any]:
    """Return `root` and the objects that it holds, by their paths. Long lists are left out.

    Args:
        only_stages: go only through lists, samplers and the like, which produce the order. A
            sampler may also hold a model or the trainer, whose state is not the loader's.
        with_arrays: include tensors and arrays.
    """
    opaque = _OPAQUE if with_arrays else (*_OPAQUE, *_ARRAYS)
    found, seen = {"": root}, {id(root)}
    waiting = deque([("", root, 0)])
    while waiting and len(found) < _MOST_OBJECTS:
        path, owner, depth = waiting.popleft()
        for name, part in _members(owner) if depth < _DEEPEST else ():
            if part is None or issubclass(type(part), opaque) or id(part) in seen:
                continue
            if _is_stage(part) or not only_stages:
                seen.add(id(part))
                found[f"{path}/{name}"] = part
                waiting.append((f"{path}/{name}", part, depth + 1))
    return found


def _is_stage(part: Any) -> bool:
    kind = type(part)  # a stage of a webdataset pipeline has `run`
    is_source = hasattr(kind, "__iter__") or hasattr(kind, "run")
    return is_source and not issubclass(kind, nn.Module | Iterator)


def _members(owner: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(owner)
    if issubclass(kind, dict):
        return owner.items() if len(owner) <= _MOST_ITEMS else ()
    if kind in _SEQUENCES:
        return enumerate(owner) if len(owner) <= _MOST_ITEMS else ()
    if kind is functools.partial:
        return [("func", owner.func), *enumerate(owner.args), *owner.keywords.items()]
    if kind in (types.MethodType, types.BuiltinMethodType):
        return [("self", owner.__self__)]
    if kind is types.FunctionType:
        return _named_generators(owner)
    methods = [getattr(kind, name, None) for name in ("__iter__", "__getitem__", "__call__")]
    named = [each for method in methods for each in _named_generators(method)]
    return [*attributes_of(owner).items(), *named]


def _named_generators(function: Any) -> list[tuple[str, Any]]:
    """Return the generators that `function` takes from its module or from an enclosing function."""
    if not isinstance(function, types.FunctionType):
        return []
    code = function.__code__
    named = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            named[name] = cell.cell_contents
    return [(f"<{name}>", value) for name, value in named.items() if _is_own_generator(value)]


def attributes_of(owner: Any) -> dict[str, Any]:
    """Return `vars(owner)`, or an empty dict if it has none."""
    return vars(owner) if type(owner).__dictoffset__ else {}


def _is_own_generator(value: Any) -> bool:
    kind = type(value)
    is_saved = issubclass(kind, KINDS) and kind is not random.SystemRandom
    return is_saved and value not in GLOBALS.values()


def own_generators(root: Any) -> list[Any]:
    """Return the generators that `root` holds, other than the global ones."""
    return list(filter(_is_own_generator, parts_of(root).values()))


class ObjectState:
    """The state of `root`: its own generators, and its attributes that hold numbers.

    An attribute is saved only once it has changed, as the epoch or a list that is shuffled in
    place does. The others are settings, which a resumed run may have edited.
    """

    def __init__(self, root: Any, with_attributes: bool = True) -> None:
        stages = parts_of(root, only_stages=True) if with_attributes else {}
        self._owners = {path: part for path, part in stages.items() if attributes_of(part)}
        self._generators = {p: g for p, g in parts_of(root).items() if _is_own_generator(g)}
        self._initial = self._pickled_attributes()
        self._changed: set[str] = set()

    def generators(self) -> dict[str, State]:
        """Return the states of the generators."""
        return {path: state_of(each) for path, each in self._current_generators().items()}

    def capture(self) -> dict[str, Any]:
        """Return the whole state, for `export`."""
        attributes = self._pickled_attributes()
        initial = self._initial.items()
        self._changed |= {path for path, old in initial if attributes.get(path, old) != old}
        return {"generators": self.generators(), "attributes": attributes}

    def export(self, captured: dict[str, Any]) -> dict[str, Any]:
        """Return what a checkpoint needs of `captured`, for `restore`."""
        pickled = captured["attributes"]
        values = {path: pickle.loads(pickled[path]) for path in sorted(self._changed & {*pickled})}
        return captured | {"attributes": {p: v for p, v in values.items() if _is_plain(v)}}

    def restore(self, state: dict[str, Any]) -> None:
        self.set_generators(state["generators"])
        current = self._pickled_attributes()
        for path, value in state["attributes"].items():
            if path in self._initial:
                self._changed.add(path)
                if (pickled := pickle.dumps(value)) != current.get(path):
                    _assign(*self._slot(path), pickle.loads(pickled))

    def set_generators(self, states: dict[str, State]) -> None:
        generators = self._current_generators()
        for path, state in states.items():
            if path in generators:
                with_state(generators[path], state)
            elif path.rpartition("/")[0] in self._owners:  # it is created on its first use
                attributes, name = self._slot(path)
                if attributes.get(name) is None:
                    attributes[name] = with_state(None, state)

    def _slot(self, path: str) -> tuple[dict[str, Any], str]:
        owner, _, name = path.rpartition("/")
        return vars(self._owners[owner]), name

    def _values(self) -> Iterator[tuple[str, Any]]:
        for path, owner in self._owners.items():
            for name, value in vars(owner).items():
                if name not in ("dataset", "data_source"):
                    yield f"{path}/{name}", value

    def _current_generators(self) -> dict[str, Any]:
        return self._generators | {p: v for p, v in self._values() if _is_own_generator(v)}

    def _pickled_attributes(self) -> dict[str, bytes]:
        pickled = {}
        for path, value in self._values():
            if _count_numbers(value) <= _MOST_NUMBERS:
                with suppress(Exception):  # only the first item of a list has been looked at
                    pickled[path] = pickle.dumps(value)
        return pickled


def _count_numbers(value: Any, depth: int = 4) -> float:
    """Estimate how many numbers `value` holds. It is infinite if `value` holds other things."""
    kind = type(value)
    if kind in (int, float) or issubclass(kind, np.number):
        return 1
    if kind is np.ndarray and value.dtype.kind in "iuf":
        return value.size
    if kind is torch.Tensor and value.is_cpu and value.layout == torch.strided:
        return value.untyped_storage().nbytes() / value.element_size()
    if depth and (kind in (*_SEQUENCES, set) or issubclass(kind, dict)):
        first = next(iter(value.values() if isinstance(value, dict) else value), 0)
        return len(value) * _count_numbers(first, depth - 1)
    return float("inf")


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.items()))
    if type(value) in (*_SEQUENCES, set):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None) or _count_numbers(value) < float("inf")


def _assign(attributes: dict[str, Any], name: str, value: Any) -> None:
    """Change a container in place, since an iterator or another object may hold it too."""
    old = attributes.get(name)
    if isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, np.ndarray | torch.Tensor) and old.shape == getattr(value, "shape", None):
        old[...] = value
    else:
        attributes[name] = value
