"""The table of config keys. The engine, its tasks and users' projects all add to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..utils import InputError
from ..utils.registrations import claim, share_with_ranks
from ..utils.registry import load_tasks


@dataclass(frozen=True)
class Key:
    """The definition of a key. See `define_key` for the fields."""

    name: str
    default: Any
    doc: str = ""
    choices: Sequence[Any] | None = None
    minimum: float | None = None
    items: type | None = None
    optional: type | None = None
    free_form: bool = False
    per_machine: bool = False

    def default_value(self) -> Any:
        return self.default() if callable(self.default) else self.default


# Global because `define_key` and `get_cfg` take no table as an argument.
KEYS: dict[str, Key] = {}
share_with_ranks("config key", KEYS, lambda: KEYS)


def define_key(
    name: str,
    default: Any,
    doc: str,
    *,
    choices: Sequence[Any] | None = None,
    minimum: float | None = None,
    items: type | None = None,
    optional: type | None = None,
    per_machine: bool = False,
) -> None:
    """Add a key to every config that `get_cfg` makes. A cell that runs again may change it.

    Args:
        name: the dotted name, such as `MY.DEPTH`. Its sections are created as needed.
        default: the default, which also fixes the type, or a function that `get_cfg` calls for it.
        doc: a sentence on what the key means.
        choices: the only values allowed (for a tuple or list, of each element).
        minimum: the smallest value allowed (for a tuple or list, of each element).
        items: the type of the elements of a tuple or list.
        optional: the key's type, if it may also be None.
        per_machine: whether the ranks of a job may have different values.
    """
    if isinstance(default, dict):
        raise InputError(f"The default of {name} is a mapping. Use define_section for it.")
    load_tasks()
    add_key(Key(name, default, doc, choices, minimum, items, optional, per_machine=per_machine))


def define_section(name: str, doc: str) -> None:
    """Add a free-form section, in which files and overrides may create any key at any depth."""
    load_tasks()
    add_key(Key(name, {}, doc, free_form=True))


def is_section(name: str) -> bool:
    """Return whether `name` is a free-form section, or has keys defined under it."""
    if name in KEYS:
        return KEYS[name].free_form
    return any(other.startswith(f"{name}.") for other in KEYS)


def names_under(prefix: str) -> list[str]:
    """Return the keys and sections defined directly under a prefix, such as `"SOLVER."`."""
    inside = (name.removeprefix(prefix) for name in KEYS if name.startswith(prefix))
    return list(dict.fromkeys(name.partition(".")[0] for name in inside))


def add_key(key: Key) -> None:
    """Add `key` to the table, unless it conflicts with an earlier definition."""
    parts = key.name.split(".")
    if not all(part.isidentifier() for part in parts):
        raise InputError(f"{key.name!r} is not a valid config key. Write it like MY.DEPTH.")
    for parent in (".".join(parts[:end]) for end in range(1, len(parts))):
        if parent in KEYS and not is_section(parent):
            raise InputError(f"{key.name} cannot be defined: {parent} is a key, not a section.")
    if is_section(key.name) and not key.free_form:
        raise InputError(f"{key.name} is already a section of the config. Choose another name.")
    known = KEYS.get(key.name, key)
    agrees = known.default == key.default or (callable(known.default) and callable(key.default))
    if not claim(("config key", key.name), is_taken=key.name in KEYS) and not agrees:
        raise InputError(
            f"The config key {key.name} is already defined, with the default {known.default!r}. "
            "Choose another name, or set the value in your config file."
        )
    KEYS[key.name] = key
