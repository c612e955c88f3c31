"""The names in users' data: comparing them, and listing them in messages."""

import unicodedata
from collections.abc import Collection
from itertools import islice


def class_name(written: object) -> str:
    """The form in which classes are matched. macOS stores an accent as a character of its own."""
    return unicodedata.normalize("NFC", str(written)).strip()


def first_few(items: Collection[object], shown: int = 5) -> str:
    """`a, b, c and 7 more`."""
    text = ", ".join(str(item) for item in islice(items, shown))
    return text if len(items) <= shown else f"{text} and {len(items) - shown} more"
