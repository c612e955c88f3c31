"""Normalizes class names, and lists names in messages."""

import unicodedata
from collections.abc import Collection, Iterable
from itertools import islice

SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test", "testing"}
IMAGE_FOLDERS = ("JPEGImages", "images", "Images")  # where labelling tools put the images


def class_name(written: object) -> str:
    """A class's name as it is shown and saved. macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", str(written)).strip()


def _key(name: object) -> str:
    # `class_name` keeps the inner white space, because saved results and checkpoints have it.
    return " ".join(class_name(name).split())


def distinct_classes(names: Iterable[str]) -> list[str]:
    """The first of each set of names that differ only in white space or Unicode form."""
    first: dict[str, str] = {}
    for name in names:
        first.setdefault(_key(name), name)
    return list(first.values())


def class_labels(classes: Iterable[str], names: Iterable[str]) -> dict[str, int]:
    """For each of `names` that is among `classes`, in any spelling, its first index there."""
    first: dict[str, int] = {}
    for label, name in enumerate(classes):
        first.setdefault(_key(name), label)
    return {name: first[_key(name)] for name in names if _key(name) in first}


def first_few(items: Collection[object], shown: int = 5) -> str:
    """Format `items` as `a, b, c and 7 more`."""
    text = ", ".join(str(item) for item in islice(items, shown))
    return text if len(items) <= shown else f"{text} and {len(items) - shown} more"
