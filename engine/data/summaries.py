"""Records the size and the classes of the data sets that are loaded from the catalog."""

from collections.abc import Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, IterableDataset

from engine.protocols import DeclaresShard, implements
from engine.utils import InputError


class DatasetSummary(NamedTuple):
    """`size` is None if it is unknown. An iterable data set always counts as a shard."""

    size: int | None
    classes: list[str]
    is_shard: bool = False


# Global because users' code loads data sets with `DatasetCatalog.get(name)`.
_summaries: ContextVar[dict[str, DatasetSummary] | None] = ContextVar("summaries", default=None)


@contextmanager
def recording_summaries() -> Iterator[dict[str, DatasetSummary]]:
    """Yield a dict that gets, by name, a summary of each data set that is loaded in the block."""
    summaries: dict[str, DatasetSummary] = {}
    token = _summaries.set(summaries)
    try:
        yield summaries
    finally:
        _summaries.reset(token)


def record_summary(name: str, dataset: Any, metadata: dict[str, Any]) -> None:
    """Tell the trainer, which compares them, the size and the classes of the data set `name`.

    `DatasetCatalog.get` calls this. Call it yourself if you read a data set in another way.

    Args:
        metadata: may have `classes` or `thing_classes`, which replace `dataset.classes`.
    """
    if (summaries := _summaries.get()) is None:
        return
    named = [metadata.get(key) for key in ("classes", "thing_classes")]
    lists: list[Any] = [
        each for each in [*named, getattr(dataset, "classes", None)] if _is_list(each)
    ]
    classes = [str(each) for each in lists[0]] if lists else []
    streams = isinstance(dataset, IterableDataset)
    size = len(dataset) if isinstance(dataset, Sized) and not streams else None
    summaries[name] = DatasetSummary(size, classes, streams or is_shard(dataset))


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", None) == 1


def is_shard(dataset: Any) -> bool:
    """Return whether `dataset` declares that it holds only this rank's samples."""
    if implements(dataset, DeclaresShard):
        return bool(dataset.is_shard)
    kinds = set(map(is_shard, dataset.datasets)) if isinstance(dataset, ConcatDataset) else set()
    if len(kinds) > 1:
        raise InputError("Only some of the data sets are shards, so they cannot be joined.")
    return any(kinds)
