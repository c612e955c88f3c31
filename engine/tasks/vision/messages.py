"""Pieces of the messages about users' data."""

from collections.abc import Collection
from itertools import islice


def first_few(items: Collection[object], shown: int = 5) -> str:
    """`a, b, c and 7 more`."""
    text = ", ".join(str(item) for item in islice(items, shown))
    return text if len(items) <= shown else f"{text} and {len(items) - shown} more"
