"""Reads a map-style `DataLoader` by its indices, so that a resume reads no skipped sample.

The sampler runs when torch would run it, and so gives the order of a plain loop over the loader.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset

from engine.protocols import DeclaresDeterminism, SetsEpoch, Stateful, implements
from engine.utils import report_progress
from engine.utils.random_state import seed_cpu_generators

from ..iterable import PlainLoader
from ..replacement import Replaced, Replacer, from_random_start
from ..workers import has_live_workers, is_standard, start_iterator, worker_options
from .base import Position, Reader, State
from .generators import (
    GLOBALS,
    PrivateGenerators,
    global_states,
    seed_generator,
    state_of,
    with_state,
)
from .object_state import ObjectState, own_generators
from .replay import RecordedPass, only_randomness

# These draw only for their first index, if they draw from a global generator.
_TORCH_SAMPLERS = (
    *(data.SequentialSampler, data.RandomSampler, data.SubsetRandomSampler),
    *(data.WeightedRandomSampler, data.DistributedSampler),
)
_BATCHES_AT_ONCE = 64  # from a sampler with private generators, which take time to exchange
_ODD = 0x9E3779B97F4A7C15


def is_indexed(loader: Any) -> bool:
    """Return whether `loader` is a `DataLoader` that reads samples by their indices."""
    if not is_standard(loader) or isinstance(loader.dataset, IterableDataset):
        return False
    return not all(implements(each, Stateful) for each in (loader, loader.dataset))


def index_sampler(loader: DataLoader[Any]) -> Any:
    """Return the sampler that gives the index or the indices of each batch."""
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _population(loader: DataLoader[Any]) -> Any:
    """Return the indices that the sampler may give, if it is one of torch's.

    The data set may have others, such as those that are held out for validation.
    """
    batches = loader.batch_sampler
    sampler: Any = batches.sampler if type(batches) is data.BatchSampler else None
    if type(sampler) is data.SubsetRandomSampler:
        return sampler.indices
    if type(sampler) is data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()
    if type(sampler) is data.DistributedSampler:
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    if type(sampler) in _TORCH_SAMPLERS:
        return range(len(sampler.data_source))
    return sampler if type(sampler) in (list, tuple, range) else None


class IndexedReader(Reader):
    """In workers, and with private generators, each batch is loaded with a seed of its own."""

    key = "indices"

    def __init__(self, loader: Any, private: PrivateGenerators | None) -> None:
        super().__init__(loader, private)
        sampler = index_sampler(loader)
        inner = sampler.sampler if type(sampler) is data.BatchSampler else sampler
        self._is_eager = type(inner) in (*_TORCH_SAMPLERS, list, tuple, range)
        self._is_random = not _is_deterministic(loader)
        in_process = self._is_random and not loader.num_workers and not private
        self.draws = in_process or not self._is_eager
        self._sampling = ObjectState([sampler, loader.generator])
        self._augmenting = ObjectState(in_process and [loader.dataset, loader.collate_fn], False)
        self._scratch = PrivateGenerators(global_states()) if private else None
        self._keys = _Keys()
        self._batch_loader: Any = None
        self._order: _Order | None = None
        self._batches: Iterator[Any] = iter(())
        self._taken = 0
        # torch draws a seed when it starts workers. Persistent ones keep it, and their epoch.
        self._seed = self._first_epoch = 0
        self._has_workers = has_live_workers(loader)
        self._draws_seed = True

    def why_no_replacement(self) -> str | None:
        loader = self.loader
        if loader.batch_sampler is None:
            return "The training loader has batch_size=None. Let it make the batches"
        if getattr(loader.batch_sampler, "batch_size", 0) == 1 and _population(loader) is None:
            return (
                "With a sampler that is not torch's, another sample of the batch takes the place "
                "of a bad one, and the batch size is 1. Use one of torch's samplers"
            )
        return None

    def setup(self) -> dict[str, Any]:
        loader = self.loader
        setup = {"samples": len(loader.dataset) if hasattr(loader.dataset, "__len__") else None}
        if not self._is_eager or (self._is_random and not self._private):
            setup["use of workers"] = bool(loader.num_workers)
        # How far the sampler runs ahead decides which numbers it draws, if the model draws too.
        if self._order is None or self._order.recorded.shares_generators:
            setup["prefetched batches"] = loader.num_workers * (loader.prefetch_factor or 0)
        return setup | {"persistent_workers": loader.persistent_workers}

    def load(self, state: State, changed: set[str]) -> State | None:
        if "ranks" in changed:  # a new rank has rank 0's state, and must not repeat its order
            return None
        if changed & {"batches", "samples"}:
            return state | {"pass": only_randomness(state["pass"])}
        return state

    def open(self, position: Position, state: State | None) -> None:
        loader = self.loader
        self._batches = iter(())  # ends the workers that are not persistent
        if state or position.taken or not loader.persistent_workers:
            self._batch_loader = None
        if state:
            self._seed, self._first_epoch = state["seed"], state["first_epoch"]
            self._draws_seed = state["draws_seed"]
        else:
            self._draws_seed = not (loader.persistent_workers and self._has_workers)
            if self._batch_loader is None:
                self._first_epoch = position.epoch
        self._has_workers = True
        recorded = RecordedPass(
            self._sampling, self._private, not self._is_eager, state and state["pass"]
        )
        recorded.open(self._start_sampler)
        order = self._order = _Order(recorded, position.taken)
        for batches in recorded.catch_up():
            order.add(batches)
            report_progress()
        if recorded.differs:
            self.inexact = (
                "The sampler gives other indices than before the checkpoint. Unless it was edited, "
                "it draws from a generator that is not seeded, or has state that cannot be found."
            )
        if state:
            self._augmenting.set_generators(state["generators"])
        self._taken = position.taken
        keys = order.keys(position.wanted, self._seed + position.epoch * _ODD)
        self._batches = self._fetch_all(keys, position.epoch)

    def _start_sampler(self) -> Iterator[list[Any]]:
        """Call the sampler and draw the workers' seed in the order in which torch does."""
        sampler = index_sampler(self.loader)
        batches = iter(sampler)
        if self._draws_seed:
            seed = torch.empty((), dtype=torch.int64).random_(generator=self.loader.generator)
            self._seed = int(seed)
            batches = iter(sampler) if self.loader.num_workers else batches
        # A sampler may fill the same list again.
        copies = (each.copy() if type(each) is list else each for each in batches)
        count = _BATCHES_AT_ONCE if self._private else 1
        return iter(lambda: [*itertools.islice(copies, count)], [])

    def _fetch_all(self, keys: Iterator[Any], epoch: int) -> Iterator[Any]:
        loader = self.loader
        if self._batch_loader is None:
            is_seeded = self._is_random and bool(loader.num_workers or self._private)
            scratch = None if loader.num_workers else self._scratch
            batches = _Batches(loader, is_seeded, scratch, self.replacer)
            if not loader.num_workers and not loader.pin_memory:
                return map(batches.__getitem__, keys)
            options = worker_options(loader)
            generator = torch.Generator().manual_seed(self._seed)
            self._batch_loader = DataLoader(
                batches,
                None,
                sampler=self._keys,
                collate_fn=_identity,
                generator=generator,
                **options,
            )
            if self._first_epoch != epoch and implements(loader.dataset, SetsEpoch):
                loader.dataset.set_epoch(self._first_epoch)
                self._keys.current = iter(())
                start_iterator(self._batch_loader, loader.dataset)
                loader.dataset.set_epoch(epoch)
        self._keys.current = keys
        return start_iterator(self._batch_loader, loader.dataset)

    def read(self) -> Any:
        try:
            batch = next(self._batches)
        finally:
            self._advance()
        self.replaced = batch if type(batch) is Replaced else None
        if self.replaced:
            batch, self.indices, _ = self.replaced
        return batch

    def skip(self) -> None:
        if not (self._order and self._order.reaches(self._taken)):
            raise StopIteration
        self._advance()

    def _advance(self) -> None:
        assert self._order
        self.indices = self._order.upcoming.pop(self._taken, None)
        self._taken += 1

    def mark(self, taken: int) -> Callable[[], State | None]:
        assert self._order
        recorded, rest = self._order.recorded, self._state_of_loading()
        calls = recorded.calls
        return lambda: rest | {"pass": recorded.state(calls)}

    def state(self) -> State | None:
        order = self._order
        return self._state_of_loading() | {"pass": order.recorded.state()} if order else None

    def _state_of_loading(self) -> State:
        return {
            "seed": self._seed,
            "draws_seed": self._draws_seed,
            "first_epoch": self._first_epoch,
            "generators": self._augmenting.generators(),
        }


def _is_deterministic(loader: DataLoader[Any]) -> bool:
    """Return whether it is certain that loading a batch draws no random numbers."""
    dataset = loader.dataset
    while type(dataset) is data.Subset:
        dataset = dataset.dataset
    declared = implements(dataset, DeclaresDeterminism) and dataset.deterministic
    is_plain = declared or type(dataset) in (data.TensorDataset, torch.Tensor, list, range)
    return is_plain and loader.collate_fn in (data.default_collate, data.default_convert)


class _Order:
    """The indices of one pass, from batch `first` on.

    Attributes:
        upcoming: by the number of the batch, those that have been sampled but not used.
    """

    def __init__(self, recorded: RecordedPass, first: int) -> None:
        self.recorded = recorded
        self.upcoming: dict[int, Any] = {}
        self._first, self._sampled = first, 0

    def add(self, batches: list[Any]) -> None:
        for indices in batches:
            if self._sampled >= self._first:
                self.upcoming[self._sampled] = indices
            self._sampled += 1

    def reaches(self, number: int) -> bool:
        """Run the sampler up to batch `number`, and return whether the pass has that batch."""
        while self._sampled <= number and (batches := next(self.recorded, None)):
            self.add(batches)
        return number < self._sampled

    def keys(self, numbers: range, seed: int) -> Iterator[tuple[int, Any]]:
        """Yield a seed and the indices for each of these batches."""
        for number in itertools.takewhile(self.reaches, numbers):
            yield (seed + number) * _ODD % 2**64 >> 1, self.upcoming[number]


class _Keys:
    """The sampler of a loader that lasts for several passes."""

    current: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.current


class _Batches(data.Dataset[Any]):
    """The batches of `loader`, by a seed and their indices. It is a `BatchSource`.

    Args:
        scratch: what to seed in place of the global generators, in the rank's own process.
    """

    def __init__(
        self,
        loader: Any,
        is_seeded: bool,
        scratch: PrivateGenerators | None,
        replacer: Replacer | None,
    ) -> None:
        self.dataset, self._collate = loader.dataset, loader.collate_fn
        self._replacer, self._population = replacer, replacer and _population(loader)
        self._fetcher = loader.fetcher if isinstance(loader, PlainLoader) else None
        self._is_random = not _is_deterministic(loader)
        self._is_batched = loader.batch_sampler is not None
        self._is_seeded, self._scratch = is_seeded, scratch
        self._generators: list[Any] | None = None
        self._is_tensors = (  # then indexing gives what stacking the samples does, much faster
            type(self.dataset) is data.TensorDataset
            and type(loader.batch_sampler) is data.BatchSampler
            and type(loader.batch_sampler.sampler) in _TORCH_SAMPLERS
            and self._collate is data.default_collate
            and all(t.layout == torch.strided and t.is_contiguous() for t in self.dataset.tensors)
        )

    def __getitem__(self, key: tuple[int, Any]) -> Any:
        if not self._is_seeded:
            return self._fetch(*key)
        if self._scratch:
            return self._scratch.call(self._fetch_seeded, *key, keep=False)
        return self._fetch_seeded(*key)

    def _fetch_seeded(self, seed: int, indices: Any) -> Any:
        if self._generators is None:
            self._generators = own_generators([self.dataset, self._collate])
            batch = self._fetch_seeded(seed, indices)
            known, self._generators = (
                self._generators,
                own_generators([self.dataset, self._collate]),
            )
            if len(known) == len(self._generators):  # else one was created on its first use
                return batch
        seed_cpu_generators(seed)
        # The sampler may draw from the data set's generator too.
        before = [(each, state_of(each)) for each in self._generators if self._scratch]
        for offset, generator in enumerate(self._generators, 1):
            seed_generator(generator, seed + offset)
        try:
            return self._fetch(seed, indices)
        finally:
            for generator, state in before:
                with_state(generator, state)

    def _fetch(self, seed: int, indices: Any) -> Any:
        if self._replacer:
            return self._replacer.load(self, seed, indices)
        return self.load(seed, indices)

    def snapshot(self) -> Callable[[], object]:
        if self._generators is None:
            self._generators = own_generators([self.dataset, self._collate])
        generators = [*GLOBALS.values(), *self._generators] if self._is_random else []
        states = [(each, state_of(each)) for each in generators]
        return lambda: [with_state(*pair) for pair in states]

    def load(self, key: int, indices: Any) -> Any:
        dataset = self.dataset
        if not self._is_batched:
            return self._collate(dataset[indices])
        if self._is_tensors:
            rows = torch.as_tensor(indices, dtype=torch.int64, device="cpu")
            return [tensor[rows] for tensor in dataset.tensors]
        return self._collate(self._read(indices))

    def _read(self, indices: Any) -> Any:
        fetch = getattr(self.dataset, "__getitems__", None)
        return fetch(indices) if fetch else [self.dataset[index] for index in indices]

    def try_sample(self, key: int, place: int, index: Any) -> None:
        if self._fetcher:  # its mapper runs in the collate function
            self._fetcher.fetch_one(index)
        else:
            self._read([index])

    def substitutes(self, key: int, place: int, indices: Any) -> Iterator[Any]:
        others = indices if self._population is None else self._population
        return from_random_start(others, key + place * _ODD)


def _identity(batch: Any) -> Any:
    return batch
