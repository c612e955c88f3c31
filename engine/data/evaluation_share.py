"""Dividing a user's evaluation loader among the ranks, so that each sample is read once."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from engine import comm
from engine.mesh import current_mesh
from engine.utils import preserved_random_state, report_progress
from engine.utils.tensors import tensors_in

from .dealing import is_split
from .loaders import EvaluationLoader
from .workers import start_iterator

_OPTIONS = (
    *("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class EvaluationShare:
    """This rank's batches of `loader`, each with its number of samples. All ranks must build it.

    A `DistributedSampler`'s padding is left out, and the batch that `drop_last` would drop is kept.
    """

    def __init__(self, loader: Any) -> None:
        mesh = current_mesh()
        self._loader, self._turn = loader, slice(None)
        self._sizes: list[int] = []
        turn = slice(mesh.data_rank, None, mesh.data_size)
        if isinstance(loader, EvaluationLoader):
            self._sizes = loader.batch_sizes
        elif not _reads_by_index(loader):
            self._turn = slice(None) if is_split(loader) else turn
        else:
            batches = _index_batches(loader)
            if _has_distributed_sampler(loader) or not is_split(loader):
                batches = comm.broadcast(batches)[turn]
            options = {name: getattr(loader, name) for name in _OPTIONS}
            self._loader = DataLoader(loader.dataset, batch_sampler=batches, **options)
            self._sizes = list(map(len, batches))

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        turn = self._turn
        batches = itertools.islice(start_iterator(self._loader), turn.start, None, turn.step)
        for index, batch in enumerate(batches):
            report_progress()
            yield self._sizes[index] if self._sizes else count_samples(batch), batch


def count_samples(batch: Any) -> int:
    """Return the size of a batch whose loader does not tell it."""
    if isinstance(batch, list) and isinstance(batch[0], Mapping) and not torch.is_tensor(batch[-1]):
        return len(batch)
    return next((len(tensor) for tensor in tensors_in(batch) if tensor.ndim), 1)


def _reads_by_index(loader: Any) -> bool:
    """A subclass with its own `__iter__` may change the batches, so it cannot be built again."""
    is_plain = getattr(type(loader), "__iter__", None) is DataLoader.__iter__
    is_map_style = is_plain and not isinstance(loader.dataset, IterableDataset)
    return is_map_style and loader.batch_sampler is not None


def _has_distributed_sampler(loader: DataLoader[Any]) -> bool:
    batcher = loader.batch_sampler
    return type(batcher) is BatchSampler and isinstance(batcher.sampler, DistributedSampler)


def _index_batches(loader: Any) -> list[list[Any]]:
    batcher = loader.batch_sampler
    if type(batcher) is BatchSampler:
        whole = range(len(loader.dataset))
        sampler = whole if _has_distributed_sampler(loader) else batcher.sampler
        batcher = BatchSampler(sampler, batcher.batch_size, drop_last=False)
    with preserved_random_state(seed=0):
        return [list(batch) for batch in batcher]
