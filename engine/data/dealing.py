"""Deals the batches of a loader to the ranks in turn, unless it is split over them already."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from engine import comm
from engine.mesh import current_mesh
from engine.protocols import Stateful, implements
from engine.utils import InputError, preserved_random_state

from .feed import Share, length_of
from .loaders import BatchLoader, TrainLoader
from .readers.digests import digest
from .readers.fingerprint import fingerprint
from .readers.generators import PrivateGenerators, global_states
from .readers.indexed import index_sampler, is_indexed
from .readers.object_state import ObjectState, parts_of
from .readers.state_trial import copy_of
from .readers.stateful_loader import StatefulLoader, has_state
from .samplers import InferenceSampler, StreamSampler
from .summaries import is_shard
from .workers import is_standard, start_iterator, temporary_workers, worker_options

_BATCHES, _INDEX_BATCHES = 2, 64  # how many the ranks compare


def share_of(loader: Any) -> Share:
    """Return this rank's share of `loader`, for a trainer. All ranks must call this.

    A loader that is dealt takes its order from a copy of rank 0's random state. The order is
    therefore the same on any number of ranks, whatever the model draws.
    """
    mesh = current_mesh()
    if isinstance(loader, TrainLoader):
        return Share(loader, loader.epoch_size / (loader.batch_size * mesh.data_size))
    length = length_of(loader)
    private = PrivateGenerators(comm.broadcast(global_states()))
    if isinstance(loader, Iterator) and mesh.data_size > 1:
        first: list[Any] = private.call(list, itertools.islice(loader, _BATCHES))
        loader, split = itertools.chain(first, loader), _differs(digest(first))
    else:
        split = is_split(loader)
    if split:
        lengths = comm.all_gather(length)
        return Share(loader, None if None in lengths else max(filter(None, lengths), default=0))
    ordering = ordering_of(loader)
    ordering.set_generators(comm.broadcast(ordering.generators()))
    torch.empty((), dtype=torch.int64).random_()  # as a loader does; a later call has a new order
    per_epoch = None if length is None else length / mesh.data_size
    return Share(loader, per_epoch, mesh.data_rank, mesh.data_size, private.states())


def set_ranks(loader: Any) -> None:
    """Give this rank's index to each `DistributedSampler` of a loader that was copied."""
    mesh = current_mesh()
    for part in parts_of(loader, only_stages=True).values():
        if isinstance(part, DistributedSampler) and part.num_replicas > 1:
            if part.num_replicas != mesh.data_size:
                raise InputError(
                    f"The DistributedSampler is for {part.num_replicas} ranks, and the job has "
                    f"{mesh.data_size}. Leave it out, and fit deals the batches to the ranks."
                )
            part.rank = mesh.data_rank


def is_split(loader: Any) -> bool:
    """Return whether `loader` gives each rank its own samples. All ranks must call this.

    Where its classes do not tell, the ranks compare what it gives them from one random state. The
    loader and the random state are left as they were, so an iterator counts as not split.
    """
    if isinstance(loader, BatchLoader):
        return True
    if current_mesh().data_size == 1 or isinstance(loader, Iterator):
        return False
    if any(comm.all_gather(_declares_split(loader))) or _differs(length_of(loader)):
        return True
    if is_indexed(loader):
        if any(isinstance(each, Iterator) for each in (loader.sampler, loader.batch_sampler)):
            return True  # a comparison would use it up, and the trainer warns of identical batches
        with _as_on_rank_0(loader):
            indices = list(itertools.islice(index_sampler(loader), _INDEX_BATCHES))
        return _differs(digest(indices)) or _has_own_samples(loader, indices)
    stages = parts_of(loader, only_stages=True).values()
    with _as_on_rank_0(loader), temporary_workers(s for s in stages if isinstance(s, DataLoader)):
        return _differs(digest(_first_batches(loader)))


def _declares_split(loader: Any) -> bool:
    return is_shard(getattr(loader, "dataset", None)) or any(
        isinstance(part, StreamSampler | InferenceSampler)
        or (isinstance(part, DistributedSampler) and part.num_replicas > 1)
        for part in parts_of(loader, only_stages=True).values()
    )


def _differs(value: Any) -> bool:
    values = comm.all_gather(value)
    return any(each != values[0] for each in values)


def ordering_of(loader: Any) -> ObjectState:
    """Return the state that the order of `loader` depends on."""
    if is_indexed(loader):
        return ObjectState([index_sampler(loader), loader.generator])
    return ObjectState(loader)


@contextmanager
def _as_on_rank_0(loader: Any) -> Iterator[None]:
    """Give all ranks' generators one state in the block, and then undo what the loader did."""
    objects = ordering_of(loader)
    before = objects.capture()
    objects.set_generators(comm.broadcast(before["generators"]))
    try:
        with preserved_random_state(seed=0):
            yield
    finally:
        objects.capture()
        objects.restore(objects.export(before))


def _has_own_samples(loader: DataLoader[Any], batches: list[Any]) -> bool:
    """Return whether the same indices mean other samples on each rank.

    Samples are read only if the data sets look different, which a path alone may cause.
    """
    dataset = loader.dataset
    if _differs((length_of(dataset), isinstance(dataset, Subset) and digest(dataset.indices))):
        return True
    names = getattr(getattr(dataset.__getitem__, "__code__", None), "co_names", ())
    if not _differs(fingerprint(dataset)) and not any("rank" in name.lower() for name in names):
        return False
    indices = batches if loader.batch_sampler is None else itertools.chain.from_iterable(batches)
    chosen = list(itertools.islice(indices, 4))
    objects = ObjectState(dataset, with_attributes=False)
    before = objects.generators()
    on_rank_0, digests = comm.broadcast(before), set()
    for _ in range(2):  # augmentation that no seed controls says nothing about the ranks
        objects.set_generators(on_rank_0)
        with preserved_random_state(seed=0):
            digests.add(digest([_sample_or_none(dataset, index) for index in chosen]))
    objects.set_generators(before)
    by_rank = comm.all_gather(digests)
    return all(len(each) == 1 for each in by_rank) and len(set().union(*by_rank)) > 1


def _sample_or_none(dataset: Any, index: Any) -> Any:
    """The step that needs a sample replaces it if it fails to load, or reports the error."""
    with suppress(Exception):
        return dataset[index]


def _first_batches(loader: Any) -> list[Any]:
    """Read from workers that end, or from a copy, or else put the loader's state back."""
    loader = loader.loader if isinstance(loader, StatefulLoader) else loader
    stateful: Any = loader if implements(loader, Stateful) else None
    if is_standard(loader) and isinstance(dataset := loader.dataset, IterableDataset):
        stateful = dataset if has_state(dataset) and not loader.num_workers else None
        if not loader.num_workers:
            with suppress(Exception):
                dataset, stateful = copy_of(dataset), None
        options = worker_options(loader, persistent_workers=False)
        loader = DataLoader(dataset, loader.batch_size, collate_fn=digest, **options)
    state = None if stateful is None else copy.deepcopy(stateful.state_dict())
    batches = list(itertools.islice(start_iterator(loader), _BATCHES))
    if stateful is not None:
        stateful.load_state_dict(state)
    return batches
