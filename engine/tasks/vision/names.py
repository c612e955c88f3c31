"""Normalizes class names, and lists names in messages."""

import unicodedata
from collections.abc import Collection
from itertools import islice


def class_name(written: object) -> str:
    """Normalize a class name for matching. macOS stores accents as separate characters."""
    return unicodedata.normalize("NFC", str(written)).strip()


def first_few(items: Collection[object], shown: int = 5) -> str:
    """Format `items` as `a, b, c and 7 more`."""
    text = ", ".join(str(item) for item in islice(items, shown))
    return text if len(items) <= shown else f"{text} and {len(items) - shown} more"
