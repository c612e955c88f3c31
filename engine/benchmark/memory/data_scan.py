"""Looks through the training data for the batches that need the most memory."""

import itertools
import math
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from engine import comm
from engine.config import CfgNode
from engine.data.loaders import TrainLoader
from engine.memory.usage import format_bytes
from engine.utils import report_progress
from engine.utils.tensors import tensors_in

DEFAULT_SECONDS = 10.0
_SHARE_FOR_EQUAL_SIZES = 0.1  # of the time, while all batches have had the same size
_FEWEST_BATCHES = 200  # a short epoch shows few of the combinations of samples and augmentations

Shapes = list[tuple[int, Sequence[int]]]  # each tensor's bytes per element, and its shape


def _stored_bytes(shapes: Shapes) -> int:
    return sum(width * math.prod(shape) for width, shape in shapes)


def _padded_bytes(shapes: Shapes) -> int:
    """The size once tensors of one kind are padded to a common shape, as a detector does."""
    kinds = defaultdict(list)
    for width, shape in shapes:
        kinds[width, len(shape)].append(shape)
    return sum(
        width * len(group) * math.prod(map(max, zip(*group, strict=True)))
        for (width, _), group in kinds.items()
    )


class DataScan:
    """Keeps the largest batch as it is stored, and the largest once it is padded.

    Attributes:
        batches: how many it has looked at.
        is_complete: whether those were the whole run's, or a whole epoch's.
    """

    def __init__(self, cfg: CfgNode, seconds: float = DEFAULT_SECONDS) -> None:
        self.batches = 0
        self.is_complete = False
        self._seconds = seconds
        is_known = cfg.SEED >= 0 and not cfg.SOLVER.MAX_EPOCHS  # which batches the run will get
        self._iterations = cfg.SOLVER.MAX_ITER if is_known else math.inf
        self._largest: dict[int, tuple[int, Any]] = {}
        self._sizes: set[tuple[int, int]] = set()  # stored and padded
        self._extent = ""

    @property
    def sizes_vary(self) -> bool:
        return len(self._sizes) > 1

    @property
    def is_conclusive(self) -> bool:
        """Whether any batch would have given the same figures."""
        return self.is_complete and not self.sizes_vary and self._sizes != {(0, 0)}

    def largest(self) -> list[Any]:
        """Return the one or two largest batches."""
        return list({id(batch): batch for _, batch in self._largest.values()}.values())

    def run(self, loader: Any, first: list[Any], rest: Iterator[Any], per_step: int) -> None:
        """Look at the batches of `loader`, which are `first` and `rest`. All ranks must call this.

        The ranks stop together, since those that share layers must choose the same batches.
        """
        count = self._iterations * per_step
        batches: Iterator[Any] = itertools.chain(first, rest)
        whole_run, whole_epoch = "those of the whole run", "those of at least an epoch"
        if isinstance(loader, TrainLoader):
            count *= loader.stride // loader.batch_size
            epoch = max(math.ceil(loader.epoch_size / loader.batch_size), _FEWEST_BATCHES)
            batches = itertools.islice(_of_all_ranks(loader), epoch)
        elif comm.get_world_size() > 1:
            whole_run, whole_epoch = f"{whole_run} on one rank", f"{whole_epoch} on one rank"
        began = time.monotonic()
        while not self._extent:
            allowed = self._seconds * (1 if self.sizes_vary else _SHARE_FOR_EQUAL_SIZES)
            end = None
            try:
                self._add(next(batches))
            except StopIteration:
                end = whole_epoch, True
            except Exception as error:  # the job may have its own way to deal with it
                end = f"up to one that failed to load ({textwrap.shorten(str(error), 100)})", False
            if not end and self.batches >= count:
                end = whole_run, True
            elif not end and time.monotonic() - began > allowed:
                end = f"as many as loaded in {allowed:g} s (--scan-seconds)", False
            self._extent, self.is_complete = next(filter(None, comm.all_gather(end)), ("", False))

    def _add(self, batch: Any) -> None:
        dense = [tensor for tensor in tensors_in(batch) if not tensor.is_nested]
        shapes: Shapes = [(tensor.element_size(), tensor.shape) for tensor in dense]
        sizes = _stored_bytes(shapes), _padded_bytes(shapes)
        for index, size in enumerate(sizes):
            if index not in self._largest or size > self._largest[index][0]:
                self._largest[index] = size, batch
        self._sizes.add(sizes)
        self.batches += 1
        report_progress()

    def __str__(self) -> str:
        text = f"Looked at {self.batches:,} micro-batches, {self._extent}. "
        if self.sizes_vary:
            smallest, largest = map(format_bytes, (min(self._sizes)[0], max(self._sizes)[0]))
            text += f"They have from {smallest} to {largest}, and the figures are for the largest."
        elif self._sizes == {(0, 0)}:
            return text + "They hold no tensors, so their sizes are unknown, and the first is used."
        else:
            text += "Their tensors have the same size."
        return text + ("" if self.is_complete else " A later one may be larger.")


def _of_all_ranks(loader: TrainLoader) -> Iterator[Any]:
    ranks = loader.stride // loader.batch_size
    for start in itertools.count(0, loader.stride):
        for rank in range(ranks):
            yield loader.fetch(range(start + rank, start + loader.stride, ranks))
