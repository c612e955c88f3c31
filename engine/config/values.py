"""Turns what the user wrote into the type that a key holds, or says why that cannot be done."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..utils import InputError, did_you_mean
from . import literals
from .keys import Key
from .literals import Bare


def storable(name: str, value: Any) -> Any:
    """A copy of `value` made only of what YAML can hold. Paths and NumPy values are converted."""
    if value is None or type(value) in (bool, int, float, str, Bare):
        return value
    if isinstance(value, Mapping):
        return {storable(name, key): storable(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        items = [storable(name, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic | np.ndarray):
        return storable(name, value.tolist())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.device | torch.torch_version.TorchVersion):
        return str(value)
    raise InputError(
        f"{name} cannot hold a value of type {type(value).__name__}, because a config must be "
        "saved as YAML. Use numbers, text, booleans, None, lists and mappings."
    )


def key_like(name: str, present: Any) -> Key:
    """The rule for a key that was added by assignment: the type of its present value, or None."""
    texts = isinstance(present, list | tuple) and {type(item) for item in present} == {str}
    return Key(name, present, items=str if texts else None, optional=type(present))


def coerce(key: Key, value: Any) -> Any:
    """`value` as `key` holds it. Raises `InputError` if it is of another kind or out of range."""
    value = storable(key.name, value)
    default = key.default_value()
    kind = key.optional or type(default)
    if value is None or (isinstance(value, Bare) and value in literals.NULLS):
        if key.optional or default is None:
            return None
        if kind in (tuple, list) or default == "":
            value = kind()
    if kind not in (tuple, list):
        return _element(key, kind, value, key.name)
    subject = f"Each element of {key.name}"
    return kind(_element(key, key.items, item, subject) for item in _elements(key, value))


def _elements(key: Key, value: Any) -> list | tuple:
    """The elements of a sequence. A lone value stands for a sequence of one."""
    if isinstance(value, str):
        value = _parse_sequence(key, value)
    if not isinstance(value, list | tuple):
        return [value]
    lone_row = key.items in (list, tuple) and value and all(_to_list(v) is None for v in value)
    return [value] if lone_row else value


def _parse_sequence(key: Key, text: str) -> Any:
    if (collection := literals.parse_collection(text)) is not None:
        return collection
    items = literals.parse_items(text)
    if items is None and text.lstrip().startswith(("(", "[", "{")):
        raise InputError(
            f"{key.name} is {text}, whose brackets, quotes or commas do not match. "
            "Write it like [a, b]."
        )
    # A comma may be part of a path, so it separates only those names that are in quotes.
    if items is None or (key.items is str and any(literals.unquote(i) == i for i in items)):
        return text
    return items


def _element(key: Key, kind: type | None, value: Any, subject: str) -> Any:
    if kind is None or kind not in _KINDS:
        return _within_limits(key, literals.interpret(value), subject)
    convert, wanted = _KINDS[kind]
    converted = convert(value)
    if converted is None:
        found = "it has no value" if value is None else f"it is {value!r}"
        raise InputError(f"{subject} must be {wanted}, but {found}.")
    return _within_limits(key, kind(converted), subject)


def _within_limits(key: Key, value: Any, subject: str) -> Any:
    if key.choices is not None and value not in key.choices:
        by_lower_case = {str(choice).lower(): choice for choice in key.choices}
        if str(value).lower() not in by_lower_case:
            raise InputError(
                f"{subject} must be one of {', '.join(map(repr, key.choices))}, but it is "
                f"{value!r}.{did_you_mean(str(value), map(str, key.choices))}"
            )
        value = by_lower_case[str(value).lower()]
    if key.minimum is not None and not (isinstance(value, int | float) and value >= key.minimum):
        raise InputError(f"{subject} must be at least {key.minimum}, but it is {value!r}.")
    return value


def _to_bool(value: Any) -> bool | None:
    return {**literals.BOOLEANS, "1": True, "0": False}.get(str(value).strip().lower())


def _to_int(value: Any) -> int | None:
    return literals.parse_whole_number(literals.unquote(str(value)))


def _to_float(value: Any) -> float | None:
    number = literals.parse_number(literals.unquote(str(value)))
    return None if number is None or str(number) == "nan" else float(str(number))


def _to_text(value: Any) -> str | None:
    if isinstance(value, Bare):
        return literals.unquote(value)
    return str(value) if type(value) in (str, int, float) else None


def _to_list(value: Any) -> list | tuple | None:
    value = literals.interpret(value)
    return value if isinstance(value, list | tuple) else None


def _to_mapping(value: Any) -> dict | None:
    value = literals.interpret(value)
    return value if isinstance(value, dict) else None


_KINDS: dict[type, tuple[Callable[[Any], Any], str]] = {
    bool: (_to_bool, "true or false"),
    int: (_to_int, "a whole number, such as 1000 or 1e3"),
    float: (_to_float, "a number, such as 0.001 or 1e-3"),
    str: (_to_text, "text (put it in quotes)"),
    list: (_to_list, "a list, such as [a, b]"),
    tuple: (_to_list, "a list, such as [a, b]"),
    dict: (_to_mapping, "a mapping, such as {NAME: Mine, period: 5}"),
}
