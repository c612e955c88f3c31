"""Dividing a user's evaluation loader among the ranks, so that each sample is read once."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from engine import comm
from engine.mesh import current_mesh
from engine.utils import preserved_random_state, report_progress
from engine.utils.tensors import tensors_in

from .dealing import is_split
from .loaders import EvaluationLoader
from .readers.indexed import index_sampler, is_indexed
from .readers.object_state import parts_of
from .workers import start_iterator, worker_options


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
        elif not is_indexed(loader):
            self._turn = slice(None) if is_split(loader) else turn
        else:
            batches = _index_batches(loader)
            stages = parts_of(index_sampler(loader), only_stages=True).values()
            is_padded = any(isinstance(stage, DistributedSampler) for stage in stages)
            if is_padded and all(comm.all_gather(all(type(b[0]) is int for b in batches))):
                batches = _each_once(comm.all_gather(batches), len(loader.dataset))[turn]
            elif not is_split(loader):
                batches = comm.broadcast(batches)[turn]
            self._loader = _with_batches(loader, batches)
            self._sizes = [] if loader.batch_sampler is None else list(map(len, batches))

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        turn = self._turn
        batches = itertools.islice(start_iterator(self._loader), turn.start, None, turn.step)
        for index, batch in enumerate(batches):
            report_progress()
            yield self._sizes[index] if self._sizes else count_samples(batch), batch


def count_samples(batch: Any) -> int:
    """Return the size of a batch whose loader does not tell it."""
    is_pair = isinstance(batch, list | tuple) and len(batch) == 2 and torch.is_tensor(batch[1])
    if is_pair and batch[1].ndim == 1:  # the input may have time as its first dimension
        return len(batch[1])
    if isinstance(batch, list) and isinstance(batch[0], Mapping) and not is_pair:
        return len(batch)
    return next((tensor.size(0) for tensor in tensors_in(batch) if tensor.ndim), 1)


def _index_batches(loader: DataLoader[Any]) -> list[list[Any]]:
    """Return the indices of each batch. A loader that does not batch has one in each."""
    sampler = index_sampler(loader)
    if type(sampler) is BatchSampler and loader.batch_sampler is not None:
        sampler = BatchSampler(sampler.sampler, sampler.batch_size, drop_last=False)
    with preserved_random_state(seed=0):
        return [[each] if loader.batch_sampler is None else list(each) for each in sampler]


def _each_once(by_rank: list[list[list[int]]], size: int) -> list[list[int]]:
    """Return all ranks' batches without the repeated indices, and then those that they left out."""
    unread, batches = set(range(size)), []
    for batch in itertools.chain.from_iterable(by_rank):
        if first_read := [index for index in dict.fromkeys(batch) if index in unread]:
            unread.difference_update(first_read)
            batches.append(first_read)
    return [*batches, *BatchSampler(sorted(unread), max(map(len, batches), default=1), False)]


def _with_batches(loader: DataLoader[Any], batches: list[list[Any]]) -> DataLoader[Any]:
    options = worker_options(loader, in_order=True)
    options["collate_fn"] = loader.collate_fn
    if loader.batch_sampler is None:
        return DataLoader(loader.dataset, None, sampler=[each for (each,) in batches], **options)
    return DataLoader(loader.dataset, batch_sampler=batches, **options)
