"""Takes containers apart and rebuilds them without calling any method that a subclass defines.

A subclass may take any arguments in its constructor, forbid changes, or share its content with its
copies. What it holds is always in a built-in collection, in its attributes, or in both.
"""

import dataclasses
import enum
import functools
from collections import OrderedDict, UserList, defaultdict, deque
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from types import BuiltinFunctionType, MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any

import torch

_MAPPINGS = (OrderedDict, dict, MappingProxyType)
_COLLECTIONS = (*_MAPPINGS, list, tuple, deque, set, frozenset)


def is_container(value: Any) -> bool:
    """Return whether `value` is a built-in collection, a mapping or a data class."""
    is_fields = dataclasses.is_dataclass(value) and not isinstance(value, enum.Enum)
    return isinstance(value, (*_COLLECTIONS, Mapping)) or (is_fields and _is_python(type(value)))


def is_mutable(container: Any) -> bool:
    """Return whether `container` can be changed, and `rebuilt` can copy it."""
    if isinstance(container, Mapping) and not isinstance(container, dict):
        return isinstance(container, MutableMapping) and _is_python(type(container))
    return not isinstance(container, tuple | frozenset)


def is_record(value: Any) -> bool:
    """Return whether `value` is declared to be data. Any other object may reach a large graph."""
    is_declared = isinstance(value, SimpleNamespace | UserList) or hasattr(
        type(value), "__attrs_attrs__"
    )
    return is_declared and _is_python(type(value)) and not callable(value)


def items_of(value: Any) -> dict[Any, Any]:
    """Return what the built-in collection of `value` holds, by key or position."""
    kind: type = type(value)
    if (base := _collection(kind)) is None:
        return {}
    return dict(base.items(value) if base in _MAPPINGS else enumerate(base.__iter__(value)))


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the attributes that are set on `value`, in its `__dict__` or its slots."""
    kind: type = type(value)
    own = vars(value) if kind.__dictoffset__ else {}
    found = {} if own is value else dict(own)  # some dicts are their own `__dict__`
    for slot in _slots(kind):
        with suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    for field in getattr(kind, "__dataclass_fields__", {}).values():
        if isinstance(field.default, torch.Tensor) and not field.init:  # it stays on the class
            found.setdefault(field.name, field.default)
    return found


def rebuilt(value: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """Return an object of the type of `value`, with other `items_of` and `attributes_of`."""
    kind: Any = type(value)
    base, create = _collection(kind), _native_base(kind).__new__
    if base in (tuple, frozenset, MappingProxyType):
        result = create(kind, items if base is MappingProxyType else list(items.values()))
    else:
        result = create(kind)
        if base in _MAPPINGS:
            for key, item in items.items():
                base.__setitem__(result, key, item)
        elif base:
            base.__init__(result, items.values(), *([value.maxlen] if base is deque else []))
    if kind.__dictoffset__ and vars(value) is value:
        object.__setattr__(result, "__dict__", result)
    slots = {slot.__name__: slot for slot in _slots(kind)}
    for name, attribute in attributes.items():
        if name in slots:
            slots[name].__set__(result, attribute)
        else:
            vars(result)[name] = attribute
    return result


@functools.lru_cache
def _collection(kind: type) -> Any:
    return next((base for base in _COLLECTIONS if base in kind.__mro__), None)


@functools.lru_cache
def _native_base(kind: type) -> Any:
    """Return the nearest base class whose instances are created in C."""
    return next(c for c in kind.__mro__ if type(vars(c).get("__new__")) is BuiltinFunctionType)


def _is_python(kind: type) -> bool:
    """Return whether the attributes of an instance are its whole state."""
    return _native_base(kind) in (object, SimpleNamespace)


@functools.lru_cache
def _slots(kind: type) -> list[Any]:
    owners = [c for c in kind.__mro__ if "__slots__" in vars(c) or c is defaultdict]
    return [v for c in owners for v in vars(c).values() if type(v) is MemberDescriptorType]
