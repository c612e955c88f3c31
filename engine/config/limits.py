"""Limits on the size and the nesting of a config. `docs/faults.md` states them."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from ..utils import InputError

MAX_BYTES = 4_000_000
MAX_VALUES = 200_000
MAX_DEPTH = 32
MAX_FILES = 100
MAX_DIGITS = 1_000

_CURE = "Keep large data in a file of its own, and put only its path in the config."


def check_depth(depth: int) -> None:
    """Raise `InputError` if a value inside `depth` sections or lists is nested too deeply."""
    if depth > MAX_DEPTH:
        raise InputError(
            f"settings are nested more than {MAX_DEPTH} levels deep, which is the limit. Use fewer "
            "levels of sections, brackets and aliases."
        )


class ConfigSize:
    """The size of a config so far. Each method raises `InputError` as soon as it passes a limit."""

    def __init__(self) -> None:
        self._files = self._characters = self._values = 0

    def add_file(self, text: str) -> None:
        self._files += 1
        if self._files > MAX_FILES:
            raise InputError(
                f"the config includes more than {MAX_FILES} files through _BASE_, which is the "
                "limit. A file counts each time that it is named. Join some of them."
            )
        self.add_text(text)
        # PyYAML would take ten seconds to reach the limit in a long list.
        if max(text.count("\n"), text.count(",")) > MAX_VALUES:
            raise InputError(
                f"the file has more than {MAX_VALUES:,} lines or commas, which is the limit. "
                f"{_CURE}"
            )

    def add_text(self, text: str) -> None:
        self._characters += len(text)
        if self._characters > MAX_BYTES:
            raise InputError(
                f"with its aliases and bases, the config has more than {MAX_BYTES:,} characters, "
                f"which is the limit. {_CURE}"
            )

    def add_value(self, depth: int, text: str = "") -> None:
        """Count one key, value or collection. `text` may itself be a list, such as `(1, 2)`."""
        check_depth(depth)
        self._values += 1 + sum(map(text.count, ",([{"))
        if self._values > MAX_VALUES:
            raise InputError(
                f"with its aliases and bases, the config has more than {MAX_VALUES:,} keys and "
                f"values, which is the limit. {_CURE}"
            )

    def add_settings(self, value: Any, depth: int = 0) -> None:
        """Count `value` and all that it contains."""
        text = value if isinstance(value, str) else ""
        self.add_value(depth, text)
        self.add_text(text)
        if isinstance(value, Mapping):
            value = list(chain.from_iterable(value.items()))
        for item in value if isinstance(value, list | tuple) else ():
            self.add_settings(item, depth + 1)
