"""Converts a value to its key's type, and checks it against the key's limits."""

import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ..utils import InputError, did_you_mean
from . import literals
from .keys import Key
from .literals import Unquoted


def to_plain(name: str, value: Any) -> Any:
    """Return a copy of `value` that YAML can hold, converting paths and NumPy values."""
    if value is None or type(value) in (bool, int, float, str, Unquoted):
        return value
    if isinstance(value, Mapping):
        return {to_plain(name, key): to_plain(name, item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        items = [to_plain(name, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.generic | np.ndarray):
        return to_plain(name, value.tolist())
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, torch.device | torch.torch_version.TorchVersion):
        return str(value)
    raise InputError(
        f"{name} cannot hold a value of type {type(value).__name__}, because a config must be "
        "saved as YAML. Use numbers, text, booleans, None, lists and mappings."
    )


def key_like(name: str, present: Any) -> Key:
    """Define a key that was added by assignment: it takes its present value's type, or None."""
    texts = isinstance(present, list | tuple) and {type(item) for item in present} == {str}
    return Key(name, present, items=str if texts else None, optional=type(present))


def coerce(key: Key, value: Any) -> Any:
    """Convert `value` for `key`. Raises `InputError` for a wrong type or a value out of range."""
    value = to_plain(key.name, value)
    default = key.default_value()
    kind = key.optional or type(default)
    if value is None or (isinstance(value, Unquoted) and value in literals.NULLS):
        if key.optional or default is None:
            return None
        if kind in (tuple, list) or default == "":
            value = kind()
    if kind not in (tuple, list):
        return _element(key, kind, value, key.name)
    subject = f"Each element of {key.name}"
    return kind(_element(key, key.items, item, subject) for item in _elements(key, value))


def _elements(key: Key, value: Any) -> list | tuple:
    """Return the elements of a sequence. A single value counts as a sequence of one."""
    if isinstance(value, str):
        value = _parse_sequence(key, value)
    if not isinstance(value, list | tuple):
        return [value]
    single_row = key.items in (list, tuple) and value and all(_to_list(v) is None for v in value)
    return [value] if single_row else value


def _parse_sequence(key: Key, text: str) -> Any:
    if (collection := literals.parse_collection(text)) is not None:
        return collection
    items = literals.parse_items(text)
    if items is None and text.lstrip().startswith(("(", "[", "{")):
        raise InputError(
            f"{key.name} is {text:.200}, whose brackets, quotes or commas do not match. "
            "Write it like [a, b]."
        )
    # A comma may be part of a path, so it separates only those names that are in quotes.
    if items is None or (key.items is str and any(literals.unquote(i) == i for i in items)):
        return text
    return items


def _element(key: Key, kind: type | None, value: Any, subject: str) -> Any:
    if kind is None or kind not in _CONVERTERS:
        return _check_limits(key, literals.infer_types(value), subject)
    convert, wanted = _CONVERTERS[kind]
    converted = convert(value)
    if converted is None:
        found = "it has no value" if value is None else f"it is {value!r:.200}"
        raise InputError(f"{subject} must be {wanted}, but {found}.")
    return _check_limits(key, kind(converted), subject)


def _check_limits(key: Key, value: Any, subject: str) -> Any:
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
    if isinstance(value, Unquoted):
        return literals.unquote(value)
    return str(value) if type(value) in (str, int, float) else None


def _to_list(value: Any) -> list | tuple | None:
    value = literals.infer_types(value)
    return value if isinstance(value, list | tuple) else None


def _to_mapping(value: Any) -> dict | None:
    value = literals.infer_types(value)
    return value if isinstance(value, dict) else None


_CONVERTERS: dict[type, tuple[Callable[[Any], Any], str]] = {
    bool: (_to_bool, "true or false"),
    int: (_to_int, "a whole number, such as 1000 or 1e3"),
    float: (_to_float, "a number, such as 0.001 or 1e-3"),
    str: (_to_text, "text (put it in quotes)"),
    list: (_to_list, "a list, such as [a, b]"),
    tuple: (_to_list, "a list, such as [a, b]"),
    dict: (_to_mapping, "a mapping, such as {NAME: Mine, period: 5}"),
}
