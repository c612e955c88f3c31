"""Refuses to resume a run whose outputs would get other class names."""

import unicodedata
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from engine.protocols import HasMetadata, implements
from engine.utils import InputError


def classes_of(model: object) -> list[str]:
    """Return the class names in the model's `checkpoint_metadata`, if it has any."""
    return classes_in(model.checkpoint_metadata) if implements(model, HasMetadata) else []


def classes_in(metadata: Mapping[str, Any]) -> list[str]:
    classes = metadata.get("classes")
    return [str(name) for name in classes] if isinstance(classes, list | tuple) else []


def require_same_classes(saved: Sequence[str], current: Sequence[str], owner: str) -> None:
    """Raise if the classes of `owner` are not the checkpoint's. An empty list is unknown."""
    if not (saved and current):
        return
    pairs = zip_longest(saved, current)
    changes = [
        f"label {label} was {_shown(then)} and is now {_shown(now)}"
        for label, (then, now) in enumerate(pairs)
        if _words(then) != _words(now)
    ]
    if changes:
        more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
        cure = "Restore the classes"
        if len(current) < len(saved) and {*map(_words, saved)} == {*map(_words, current)}:
            cure = f"These are spellings of one class. Set MODEL.CLASSES to {list(saved)}"
        raise InputError(
            f"The classes of {owner} are not the checkpoint's: {'; '.join(changes[:3])}{more}. "
            f"{cure} or, to keep only the weights, start a new run with MODEL.WEIGHTS."
        )


def _words(name: str | None) -> tuple[str, ...] | None:
    """Names that differ only in white space or Unicode form are the same class."""
    return None if name is None else tuple(unicodedata.normalize("NFC", name).split())


def _shown(name: str | None) -> str:
    return "absent" if name is None else repr(name)
