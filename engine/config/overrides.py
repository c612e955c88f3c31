"""Overrides from the command line, or from a list in Python."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..utils import InputError
from .keys import KEYS
from .literals import Bare, parse_name

_USAGE = "Write overrides as KEY VALUE or KEY=VALUE, and put a value with spaces in quotes."


def parse_overrides(words: Iterable[Any]) -> list[Mapping[Any, Any]]:
    """Nested settings for each override in a mix of `KEY VALUE` and `KEY=VALUE`."""
    if isinstance(words, str):
        raise InputError(f"Overrides are a list of words, not the one text {words!r}. Split it.")
    pairs: list[tuple[str, Any]] = []
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        if not isinstance(word, str) or not re.fullmatch(r"[^\W\d][\w.-]*(=.*)?", word, re.DOTALL):
            after = f" after the value of {pairs[-1][0]}" if pairs else ""
            raise InputError(f"Expected a config key{after}, but found {word!r}. {_USAGE}")
        name, equals, value = word.partition("=")
        if not equals:
            if not remaining or _is_dotted_key(remaining[0]):
                raise InputError(f"The override {name} has no value. {_USAGE}")
            value = remaining.pop(0)
        pairs.append((name, Bare(value) if isinstance(value, str) else value))
    return [nest(name, value) for name, value in pairs]


class Dotted(dict):
    """Settings that were written as a dotted key, which can only lead through sections."""


def nest(dotted: str, value: Any) -> Dotted:
    """`{"A": {"B": value}}` for the key `A.B`."""
    name, dot, rest = dotted.partition(".")
    return Dotted({parse_name(Bare(name)): nest(rest, value) if dot else value})


def _is_dotted_key(word: Any) -> bool:
    name = word.partition("=")[0] if isinstance(word, str) else ""
    return "." in name and name in KEYS
