"""What every reader of annotations returns, and its account of what it repaired."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

logger = logging.getLogger(__name__)

Record = dict[str, Any]
"""One of Detectron2's data set dicts: an image and its annotations."""


@dataclass
class Annotations:
    """A labelled data set.

    Attributes:
        classes: the names that each annotation's `category_id` indexes.
        category_ids: the user's own id of each class.
        records: one for each image. They may be made on the way, and so be good for one pass.
    """

    classes: list[str]
    category_ids: list[Any]
    records: Iterable[Record]


class Repairs(Counter[str]):
    """Counts of what was repaired or dropped, by description."""

    def report(self, source: str) -> None:
        if self:
            counts = "; ".join(f"{what}: {count}" for what, count in self.items() if count)
            warn_once(f"{source}: {counts}.")


@cache
def warn_once(message: str) -> None:
    """A data set is read again for each evaluation, and its faults are news only once."""
    logger.warning(message)
