"""Compares two configs, or any two nested mappings."""

from collections.abc import Mapping
from typing import Any


class _Absent:
    def __repr__(self) -> str:
        return "(not set)"


ABSENT = _Absent()


def flatten(mapping: Mapping[Any, Any], separator: str = ".") -> dict[str, Any]:
    """Return the values of a nested mapping by dotted key. Lists are not flattened."""
    flat = {}
    for name, value in mapping.items():
        if isinstance(value, Mapping):
            inner = flatten(value, separator)
            flat.update({f"{name}{separator}{key}": item for key, item in inner.items()})
        else:
            flat[str(name)] = value
    return flat


def differences(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> list[tuple[str, Any, Any]]:
    """Return (dotted key, old value, new value) for each key that differs, sorted by key.

    A side that lacks the key has `ABSENT`, which prints as "(not set)".
    """
    before, after = flatten(old), flatten(new)
    rows = [
        (key, before.get(key, ABSENT), after.get(key, ABSENT)) for key in sorted(before | after)
    ]
    return [row for row in rows if not same_value(row[1], row[2])]


def same_value(a: Any, b: Any) -> bool:
    """Compare two config values. A list equals a tuple, and NaN equals NaN."""
    if isinstance(a, Mapping) and isinstance(b, Mapping):
        return a.keys() == b.keys() and all(same_value(a[name], b[name]) for name in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(same_value, a, b))
    if isinstance(a, Mapping) or isinstance(b, Mapping):
        return False
    return bool(a == b or (a != a and b != b))
