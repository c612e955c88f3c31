"""Notices ranks or workers that get the same batches."""

import logging
from typing import Any

from torch.utils.data import IterableDataset

from engine import comm
from engine.mesh import Mesh

from .readers.digests import digest, part_digests
from .readers.fingerprint import fingerprint
from .readers.indexed import is_indexed

logger = logging.getLogger(__name__)

BATCHES_TO_COMPARE = 2  # with one batch, a copy cannot be told from constant data
_MAP_CURE = "Give the DataLoader a DistributedSampler, or train with engine.fit, which deals them."
_ITERABLE_CURE = (
    "Split the data by engine.comm.get_rank(), as datasets.distributed.split_dataset_by_node and "
    "webdataset.split_by_node do, or train with engine.fit, which deals the batches."
)


class FirstBatches:
    """Checksums of the first batches that a feed has given."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        is_iterable = isinstance(getattr(loader, "dataset", None), IterableDataset)
        self._workers = getattr(loader, "num_workers", 0) if is_iterable else 0
        self._parts: list[list[int]] = []
        self._indices: list[int] = []
        self.is_complete = comm.get_world_size() == 1 and self._workers < 2

    def add(self, batch: Any, indices: Any) -> None:
        parts = self._parts
        parts.append(part_digests(batch))
        self._indices.append(digest(indices))
        self.is_complete = len(parts) >= max(BATCHES_TO_COMPARE, self._workers + 1)
        if self.is_complete and self._workers > 1 and parts[0] == parts[1] != parts[-1]:
            logger.warning(
                "The loader's workers give identical batches, so each sample is used %d times. "
                "Split the iterable data set by torch.utils.data.get_worker_info(), or use at most "
                "one worker.",
                self._workers,
            )

    def signs(self) -> dict[str, str]:
        """Return values that two ranks share only if they have the same samples, with the cure.

        Constant data gives none. Augmentation hides the same samples, but not their labels.
        """
        parts = self._parts[:BATCHES_TO_COMPARE]
        if len(parts) < BATCHES_TO_COMPARE or parts[0] == parts[1]:
            return {}
        if not is_indexed(self._loader):
            return {repr(parts): _ITERABLE_CURE}
        samples = self._indices, fingerprint(self._loader.dataset)
        varying = [(samples, pair) for pair in zip(*parts, strict=False) if pair[0] != pair[1]]
        return dict.fromkeys(map(repr, [parts, *varying]), _MAP_CURE)


def warn_of_identical_ranks(first_batches: FirstBatches | None, mesh: Mesh) -> None:
    """Warn if two ranks with different shares have got the same samples. All must call this."""
    by_rank = comm.all_gather(first_batches.signs() if first_batches else {})
    first_with: dict[str, int] = {}
    for rank in range(0, len(by_rank), mesh.model_size):
        for sign, cure in by_rank[rank].items():
            if (other := first_with.setdefault(sign, rank)) != rank:
                message = "Ranks %d and %d get identical batches, so they repeat each other's work."
                logger.warning(f"{message} %s", other, rank, cure)
                return
