"""The loaders for map-style data sets."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from engine.mesh import Mesh, current_mesh
from engine.utils import InputError, seed_all_rng

from .counter_random import CounterRandom
from .fetching import Fetcher
from .prefetch import on_device
from .replacement import Replaced, Replacer
from .samplers import InferenceSampler, StreamSampler
from .summaries import is_shard
from .workers import start_iterator


class BatchLoader:
    """Fetches batches by their positions, in this process or in workers."""

    def __init__(
        self,
        fetcher: Fetcher,
        batch_size: int,
        num_workers: int = 0,
        prefetch_factor: int = 2,
        pin_memory: bool = False,
    ) -> None:
        self.fetcher = fetcher
        self.batch_size = batch_size
        self.num_workers = num_workers
        self._worker_options = {"prefetch_factor": prefetch_factor, "pin_memory": pin_memory}
        self._mesh = self._first_mesh = current_mesh()

    @property
    def dataset(self) -> Any:
        return self.fetcher.dataset

    def fetch(self, positions: range) -> Any:
        """Return the batch of the samples at `positions`."""
        raise NotImplementedError

    def use_mesh(self, mesh: Mesh) -> None:
        """Give the same samples to the ranks that share layers, if it was built without `mesh`."""
        mesh = max(self._first_mesh, mesh, key=lambda each: each.model_size)
        if mesh.model_size != self._mesh.model_size and not is_shard(self.dataset):
            self._divide_over(mesh)

    def _divide_over(self, mesh: Mesh) -> None:
        raise NotImplementedError

    def _fetch_all(self, batches: Iterable[range]) -> Iterator[Any]:
        if not self.num_workers:
            return map(self.fetch, batches)
        options: dict[str, Any] = {
            "dataset": _BatchDataset(self),
            "sampler": batches,
            "batch_size": None,
            "collate_fn": _identity,
            "num_workers": self.num_workers,
            "generator": torch.Generator(),  # the default would advance the global one
            **self._worker_options,
        }
        return map(_raise_input_error, start_iterator(DataLoader(**options)))


class TrainLoader(BatchLoader):
    """This rank's micro-batches of an endless stream. Its workers last as long as its iterator.

    Attributes:
        batch_size: the samples in one micro-batch of this rank.
        position: the samples that all ranks together have taken. It is the loader's whole state.
        device: where batches are put; None leaves them on the CPU.
        seeds_generators: with each batch, seed the global generators from the position and the
            rank. A loop that saves no random state then resumes exactly.
        replacer: replaces the samples that fail to load, in iterators that are created afterwards.
        replaced: the latest batch, if it had such samples.
    """

    def __init__(self, fetcher: Fetcher, sampler: StreamSampler, **options: Any) -> None:
        super().__init__(fetcher, **options)
        self.sampler = sampler
        self.position = 0
        self.device: torch.device | None = None
        self.seeds_generators = False
        self.replacer: Replacer | None = None
        self.replaced: Replaced | None = None

    @property
    def epoch_size(self) -> int:
        return self.sampler.epoch_size

    @property
    def stride(self) -> int:
        """The samples that all ranks together take with one batch each."""
        return self.batch_size * self._mesh.data_size

    def _divide_over(self, mesh: Mesh) -> None:
        self.batch_size, self._mesh = self.stride // mesh.data_size, mesh

    def fetch(self, positions: range) -> Any:
        indices = self.sampler.indices(positions)
        if self.replacer:
            return self.replacer.load(_StreamSource(self), positions, indices.numpy())
        return self.fetcher(indices, CounterRandom(self.sampler.seed, positions))

    def __iter__(self) -> Iterator[Any]:
        rank, ranks, stride = self._mesh.data_rank, self._mesh.data_size, self.stride
        starts = itertools.count(self.position, stride)
        batches = self._fetch_all(range(start + rank, start + stride, ranks) for start in starts)
        for batch in on_device(batches, self.device):
            if self.seeds_generators:
                own = self.position + rank
                seed_all_rng(*CounterRandom(self.sampler.seed ^ 1, range(own, own + 1)).seeds())
            self.position += stride
            self.replaced = batch if type(batch) is Replaced else None
            yield self.replaced.batch if self.replaced else batch

    def latest_indices(self) -> list[int]:
        """Return those of the samples in the batch that was yielded last."""
        first = self.position - self.stride + self._mesh.data_rank
        return self.sampler.indices(range(first, self.position, self._mesh.data_size)).tolist()

    def state_dict(self) -> dict[str, int]:
        return {"position": self.position, "seed": self.sampler.seed, "epoch_size": self.epoch_size}

    def load_state_dict(self, state: dict[str, int]) -> None:
        """Load a saved position. It applies to iterators that are created afterwards.

        If the epochs had another size, the position is scaled, so that their count is kept.
        """
        saved_size = state.get("epoch_size", self.epoch_size)
        self.position = state["position"] * self.epoch_size // saved_size
        self.sampler.seed = state["seed"]


class EvaluationLoader(BatchLoader):
    """This rank's share of one pass over a data set.

    Each rank gets whole batches, so the model sees the same ones on any number of ranks.
    """

    def __init__(self, fetcher: Fetcher, **options: Any) -> None:
        super().__init__(fetcher, **options)
        self._divide_over(self._mesh)

    def _divide_over(self, mesh: Mesh) -> None:
        size, step, self._mesh = len(self.dataset), self.batch_size, mesh
        count = math.ceil(size / step)
        with mesh.as_current():
            share = range(count) if is_shard(self.dataset) else InferenceSampler(count)
        self._batches = [range(i * step, min((i + 1) * step, size)) for i in share]
        self.batch_sizes = list(map(len, self._batches))

    def fetch(self, positions: range) -> Any:
        indices = torch.arange(positions.start, positions.stop)
        return self.fetcher(indices, CounterRandom(0, positions))

    def __iter__(self) -> Iterator[Any]:
        return self._fetch_all(self._batches)

    def __len__(self) -> int:
        return len(self._batches)


class _StreamSource:
    """The `BatchSource` of a `TrainLoader`. A batch's key is the range of its positions."""

    def __init__(self, loader: TrainLoader) -> None:
        self.dataset, self._fetcher, self._sampler = loader.dataset, loader.fetcher, loader.sampler

    def snapshot(self) -> Callable[[], None]:
        return lambda: None  # each sample has its own seed

    def load(self, key: range, indices: Any) -> Any:
        return self._fetcher(torch.as_tensor(indices), CounterRandom(self._sampler.seed, key))

    def try_sample(self, key: range, place: int, index: Any) -> None:
        random = CounterRandom(self._sampler.seed, key[place : place + 1])
        self._fetcher.try_sample(int(index), random)

    def substitutes(self, key: range, place: int, indices: Any) -> Iterator[Any]:
        yield from self._sampler.substitutes(key[place]).numpy()


class _BatchDataset:
    def __init__(self, loader: BatchLoader) -> None:
        self._loader = loader

    def __getitem__(self, positions: range) -> Any:
        try:
            return self._loader.fetch(positions)
        except InputError as error:
            return error  # if raised here, its message would become the worker's traceback


def _raise_input_error(batch: Any) -> Any:
    if isinstance(batch, InputError):
        raise batch
    return batch


def _identity(batch: Any) -> Any:
    return batch
