"""The result types of the annotation readers, and the log of their repairs."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..vision.names import class_labels, distinct_classes

logger = logging.getLogger(__name__)

Record = dict[str, Any]
"""One of Detectron2's data set dicts: an image and its annotations."""


@dataclass
class Annotations:
    """A labelled data set.

    Attributes:
        classes: the names that each annotation's `category_id` indexes.
        category_ids: the user's own id of each class.
        records: one for each image. This may be a generator, so iterate over it only once.
    """

    classes: list[str]
    category_ids: list[Any]
    records: Iterable[Record]


class Repairs(Counter[str]):
    """Counts of what was repaired or dropped, by description."""

    def report(self, source: str) -> None:
        if self.total():
            counts = "; ".join(f"{what}: {count}" for what, count in self.items() if count)
            warn_once(f"{source}: {counts}.")


def merged_classes(names: list[str], repairs: Repairs) -> tuple[list[str], list[int]]:
    """The distinct classes among `names`, and the index of each name in them."""
    classes = distinct_classes(names)
    repairs["categories of the same name merged"] += len(names) - len(classes)
    label_of = class_labels(classes, names)
    return classes, [label_of[name] for name in names]


@cache
def warn_once(message: str) -> None:
    """Log a warning once per process. A data set may be read more than once."""
    logger.warning(message)
