"""Parses numbers, lists and mappings in unquoted text from a config file or the command line.

Neither `ast.literal_eval` nor YAML reads all the released forms: the first rejects `(a, b)` and
treats the backslashes of a Windows path as escapes, and the second has no round brackets.
"""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from .limits import MAX_DIGITS, check_depth

NULLS = ("None", "null", "Null", "NULL", "~")
BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}

_CLOSING = {"(": ")", "[": "]", "{": "}"}
_TOKEN = re.compile(r"""[][(){}'",:]|\S[^][(){}'",:]*""")  # a punctuation mark, or other text
# No leading zeros: YAML reads 010 as 8, people as 10, and 30,000 must not become (30, 0).
_WHOLE = r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)"
_REAL = rf"({_WHOLE}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]{{1,3}})?"


class Unquoted(str):
    """Text that was written without quotes, so that its meaning depends on its key."""

    __slots__ = ()


def parse_number(text: str) -> int | float | None:
    """Return the number in `text`, or None."""
    text = text.strip()
    if len(text) > MAX_DIGITS:
        return None
    if re.fullmatch(_WHOLE, text):
        return int(text)
    if re.fullmatch(_REAL, text):
        return float(text)
    if re.fullmatch(r"[-+]?\.?inf", text, re.IGNORECASE):
        return -math.inf if text[0] == "-" else math.inf
    return math.nan if text.lower() == ".nan" else None


def parse_whole_number(text: str) -> int | None:
    """Return the integer that `text` equals exactly, such as `1e4` or `90000.0`, or None."""
    if len(text) > MAX_DIGITS or not re.fullmatch(_REAL, text.strip()):
        return None
    number = Decimal(text)
    return int(number) if number == int(number) else None


def unquote(text: str) -> str:
    """Strip the quotes from `text`, if it has any. The backslashes of Windows paths are kept."""
    if len(text) < 2 or text[0] not in "'\"" or text[-1] != text[0] or text[0] in text[1:-1]:
        return text
    inside = text[1:-1]
    all_doubled = "\\" not in inside.replace("\\\\", "")
    return inside.replace("\\\\", "\\") if all_doubled else inside


def split_outside_brackets(text: str, separator: str) -> list[Unquoted] | None:
    """Split at separators outside brackets and quotes. Returns None if those are unbalanced."""
    pieces, start, closers, previous = [], 0, list[str](), ","
    for found in _TOKEN.finditer(text):
        index, token = found.start(), found[0]
        if closers and token == closers[-1]:
            closers.pop()
        elif closers and closers[-1] in "'\"":
            continue
        elif token in "'\"" and previous in "([{,:":  # elsewhere it is an apostrophe
            closers.append(token)
        elif token in _CLOSING:
            closers.append(_CLOSING[token])
            check_depth(len(closers))
        elif token in _CLOSING.values():
            return None
        elif token == separator and not closers:
            pieces.append(text[start:index])
            start = index + 1
        previous = token
    return None if closers else [Unquoted(piece.strip()) for piece in (*pieces, text[start:])]


def parse_items(text: str) -> list[Unquoted] | None:
    """Split `a, b`, which may have a trailing comma. Returns None if it is not such a list."""
    items = split_outside_brackets(text, ",")
    if items and not items[-1]:
        items.pop()
    return items if items is not None and all(items) else None


def parse_collection(text: str) -> tuple | list | dict | None:
    """Parse the outer level of `(a, b)`, `[a, b]` or `{a: b}`. Returns None for other text."""
    text = text.strip()
    if not text or _CLOSING.get(text[0]) != text[-1]:
        return None
    items = parse_items(text[1:-1])
    if items is None or text[0] == "[":
        return items
    if text[0] == "(":
        return tuple(items)
    mapping = {}
    for item in items:
        name, *value = split_outside_brackets(item, ":") or [item]
        if not value:
            return None
        mapping[parse_name(name)] = Unquoted(item[len(name) :].lstrip()[1:].strip())
    return mapping


def parse_name(name: Any) -> Any:
    """Parse a mapping's key, which is text unless it is an unquoted number."""
    if not isinstance(name, Unquoted):
        return name
    number = parse_number(name)
    return number if number is not None and math.isfinite(number) else str(unquote(name))


def infer_types(value: Any) -> Any:
    """Convert each `Unquoted` in `value` to the type that it looks like. For untyped keys."""
    if isinstance(value, Unquoted):
        return _infer_type(value)
    if isinstance(value, Mapping):
        return {name: infer_types(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [infer_types(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _infer_type(text: Unquoted) -> Any:
    if text in NULLS:
        return None
    if text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    if (number := parse_number(text)) is not None:
        return number
    if (collection := parse_collection(text)) is not None:
        return infer_types(collection)
    return str(unquote(text))
