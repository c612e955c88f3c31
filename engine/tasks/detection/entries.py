"""Parses JSON, and the fields that annotation files and results files share."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from engine.utils import InputError, read_text

from .annotations import Repairs
from .limits import check_json_depth, check_json_size

Size = tuple[int, int] | None
"""An image's height and width, where they are known."""


class EntryError(Exception):
    """An entry of a file is invalid. The reader adds the entry's location to the message."""


@contextmanager
def errors_at(location: str) -> Iterator[None]:
    """Turn an `EntryError` in the block into an `InputError` that starts with `location`."""
    try:
        yield
    except EntryError as error:
        raise InputError(f"{location}: {error}") from None


def size_of(record: dict[str, Any]) -> Size:
    size = record.get("height", 0), record.get("width", 0)
    return size if all(size) else None


def read_json(
    path: str, object_hook: Callable[[dict], Any] | None = None, max_bytes: int | None = None
) -> Any:
    check_json_size(path)
    try:
        text = read_text(path, max_bytes=max_bytes)
        check_json_depth(path, text)
        return json.loads(text, object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON "
            f"({error.msg}). Export the file again."
        ) from None
    except InputError:
        raise
    except ValueError:  # from Python's limit on the digits of an integer
        raise InputError(
            f"{path} has an integer of more than {sys.get_int_max_str_digits():,} digits, which is "
            "the limit. Export the file again."
        ) from None
    except MemoryError:
        raise InputError(
            f"{path} does not fit in the memory that this job may use. Give the job more, or split "
            "the file into several and list them all in DATASETS."
        ) from None


def field(entry: Any, name: str) -> Any:
    if not isinstance(entry, dict):
        raise EntryError(f"it is {entry!r:.40}, not an object with fields. Remove it.")
    if entry.get(name) in (None, ""):
        raise EntryError(f"it has no {name}. Add one, or remove the entry.")
    return entry[name]


def identifier(entry: Any, name: str) -> Any:
    value = field(entry, name)
    if isinstance(value, list | dict):
        raise EntryError(f"its {name} is {value!r:.40}. Use a number or a string.")
    return value


def numbers(values: Any, name: str) -> list[float]:
    """Finite floats from a list of numbers, which may be written as text."""
    try:
        converted = [*map(float, values)] if isinstance(values, list | tuple) else [math.nan]
    except (TypeError, ValueError, OverflowError):
        converted = [math.nan]
    if not math.isfinite(sum(converted)):
        raise EntryError(f"its {name} must be made of finite numbers, but is {values!r:.60}.")
    return converted


def flag(value: Any) -> int:
    """0 or 1, from a number, a boolean or either as text."""
    return int(str(value).strip().lower() in ("1", "1.0", "true"))


class IdTable:
    """Maps each id to its position. An id such as 7 also matches "7", and vice versa."""

    def __init__(self, name: str, ids: Iterable[Any]) -> None:
        self._name = name
        self._exact = {key: position for position, key in enumerate(ids)}
        self._by_text = {str(key): position for key, position in self._exact.items()}

    def find(self, entry: Any, repairs: Repairs) -> int:
        """The position of the id that `entry` refers to."""
        value = identifier(entry, self._name)
        position = self._exact.get(value)
        if position is None:
            position = self._by_text.get(str(value).strip())
            repairs["ids matched across text and number"] += 1
        if position is None:
            listed = "images" if self._name == "image_id" else "categories"
            raise EntryError(
                f"its {self._name} {value!r:.60} is not among the {listed}. Add it there, or "
                "remove the entry."
            )
        return position
