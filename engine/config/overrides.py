"""Parses config overrides from the command line or from a list."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from ..utils import InputError
from .keys import KEYS
from .limits import ConfigSize, check_depth
from .literals import Unquoted, parse_name
from .yaml_format import errors_at

_USAGE = "Write overrides as KEY VALUE or KEY=VALUE, and put a value with spaces in quotes."


def parse_overrides(words: Iterable[Any]) -> list[Mapping[Any, Any]]:
    """Return nested settings for each override in a mix of `KEY VALUE` and `KEY=VALUE`."""
    if isinstance(words, str):
        raise InputError(f"Overrides must be a list, but they are the string {words!r}. Split it.")
    pairs: list[tuple[str, Any]] = []
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        if not isinstance(word, str) or not re.fullmatch(r"[^\W\d][\w.-]*(=.*)?", word, re.DOTALL):
            after = f" after the value of {pairs[-1][0]}" if pairs else ""
            raise InputError(f"Expected a config key{after}, but found {word!r}. {_USAGE}")
        name, equals, value = word.partition("=")
        if not equals:
            following = str(remaining[0]).partition("=")[0] if remaining else ""
            if not remaining or ("." in following and following in KEYS):
                raise InputError(f"The override {name} has no value. {_USAGE}")
            value = remaining.pop(0)
        pairs.append((name, Unquoted(value) if isinstance(value, str) else value))
    layers: list[Mapping[Any, Any]] = []
    size = ConfigSize()
    for name, value in pairs:
        with errors_at(f"The override {name:.60}"):
            layers.append(nest(name, value))
            size.add_settings(layers[-1])
    return layers


class DottedKey(dict):
    """Nested settings made from a key such as `A.B.C`, in which `A` and `B` must be sections."""


def nest(dotted: str, value: Any) -> DottedKey:
    """Return `{"A": {"B": value}}` for the key `A.B`."""
    check_depth(dotted.count(".") + 1)
    name, dot, rest = dotted.partition(".")
    return DottedKey({parse_name(Unquoted(name)): nest(rest, value) if dot else value})
