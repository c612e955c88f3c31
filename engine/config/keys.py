"""The table of config keys, to which the engine, its tasks and users' projects all add."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..utils import InputError


@dataclass(frozen=True)
class Key:
    """What one key accepts. The fields are `define_key`'s arguments."""

    name: str
    default: Any
    doc: str = ""
    choices: Sequence[Any] | None = None
    minimum: float | None = None
    items: type | None = None
    optional: type | None = None
    free_form: bool = False

    def default_value(self) -> Any:
        return self.default() if callable(self.default) else self.default


KEYS: dict[str, Key] = {}
SECTIONS: set[str] = set()


def define_key(
    name: str,
    default: Any,
    doc: str,
    *,
    choices: Sequence[Any] | None = None,
    minimum: float | None = None,
    items: type | None = None,
    optional: type | None = None,
) -> None:
    """Add a key to every config that `get_cfg` makes.

    Args:
        name: the dotted name, such as `MY.DEPTH`. Its sections are created as needed.
        default: the default, which also fixes the type, or a function that `get_cfg` calls for it.
        doc: a sentence on what the key means.
        choices: the only values allowed (for a tuple or list, of each element).
        minimum: the least value allowed (likewise).
        items: the type of the elements of a tuple or list.
        optional: the key's type, if it may also be None.
    """
    if isinstance(default, dict):
        raise InputError(f"The default of {name} is a mapping. Use define_section for it.")
    _add(Key(name, default, doc, choices, minimum, items, optional))


def define_section(name: str, doc: str) -> None:
    """Add a free-form section, in which files and overrides may create any key at any depth."""
    _add(Key(name, {}, doc, free_form=True))
    SECTIONS.add(name)


def names_under(prefix: str) -> list[str]:
    """The keys and sections defined directly under `prefix` (`""` or `"SOLVER."`), in order."""
    inside = (name.removeprefix(prefix) for name in KEYS if name.startswith(prefix))
    return list(dict.fromkeys(name.partition(".")[0] for name in inside))


def _add(key: Key) -> None:
    parts = key.name.split(".")
    if not all(part.isidentifier() for part in parts):
        raise InputError(f"{key.name!r} cannot name a config key. Write it like MY.DEPTH.")
    parents = [".".join(parts[:end]) for end in range(1, len(parts))]
    for parent in parents:
        if parent in KEYS and parent not in SECTIONS:
            raise InputError(f"{key.name} cannot be defined: {parent} is a key, not a section.")
    if key.name in SECTIONS and not key.free_form:
        raise InputError(f"{key.name} is already a section of the config. Choose another name.")
    # A notebook cell that runs twice repeats its definitions, with new function objects.
    known = KEYS.get(key.name, key)
    if known.default != key.default and not (callable(known.default) and callable(key.default)):
        raise InputError(
            f"The config key {key.name} is already defined, with the default {known.default!r}. "
            "Choose another name, or set the value in your config file."
        )
    KEYS[key.name] = key
    SECTIONS.update(parents)
