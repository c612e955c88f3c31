"""Notices ranks or workers that get the same batches."""

import logging
from typing import Any

from torch.utils.data import IterableDataset

from engine import comm
from engine.mesh import Mesh

from .digests import digest, part_digests
from .fingerprint import fingerprint
from .indexed import is_indexed

logger = logging.getLogger(__name__)

STEPS_TO_COMPARE = 2  # with one batch, a copy cannot be told from constant data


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
        self.is_complete = len(parts) >= max(STEPS_TO_COMPARE, self._workers + 1)
        if self.is_complete and self._workers > 1 and parts[0] == parts[1] != parts[-1]:
            logger.warning(
                "The loader's workers give identical batches, so each sample is used %d times. "
                "Split the iterable data set by torch.utils.data.get_worker_info(), or use at most "
                "one worker.",
                self._workers,
            )

    def compare_ranks(self, mesh: Mesh, is_dealt: bool) -> None:
        """Warn if two ranks that should not have got the same samples. All must call this."""
        if is_dealt or mesh.data_size == 1:
            return
        loader = self._loader
        samples = (self._indices, fingerprint(loader.dataset)) if is_indexed(loader) else None
        shares = comm.all_gather((self._parts[:STEPS_TO_COMPARE], samples))[:: mesh.model_size]
        first_with: dict[Any, int] = {}
        for share, (parts, samples) in enumerate(shares):
            for sign in _signs(parts, samples):
                if (other := first_with.setdefault(sign, share)) != share:
                    ranks = other * mesh.model_size, share * mesh.model_size
                    cure = _MAP_CURE if samples else _ITERABLE_CURE
                    logger.warning(_SAME_BATCHES, *ranks, cure)
                    return


_SAME_BATCHES = "Ranks %d and %d get identical batches, so they repeat each other's work. %s"
_MAP_CURE = "Give the DataLoader a DistributedSampler, or train with engine.fit, which deals them."
_ITERABLE_CURE = (
    "Split the data by engine.comm.get_rank(), as datasets.distributed.split_dataset_by_node and "
    "webdataset.split_by_node do, or train with engine.fit, which deals the batches."
)


def _signs(parts: list[list[int]], samples: Any) -> list[Any]:
    """Return values that two ranks share only if they have the same samples.

    Constant data gives none. Augmentation hides the same samples, but not their labels.
    """
    if len(parts) < STEPS_TO_COMPARE or parts[0] == parts[1]:
        return []
    varying = [pair for pair in zip(*parts, strict=False) if pair[0] != pair[1]]
    return [repr(parts), *(repr((samples, pair)) for pair in varying if samples)]
