"""Fetches the batch for given indices, with random numbers that depend only on the position."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import TensorDataset, default_collate

from engine.protocols import DeclaresDeterminism, FetchesBatches, HasCollate, implements
from engine.utils.random_state import preserved_cpu_generators, seed_cpu_generators

from .counter_random import CounterRandom
from .failed_samples import note_batch, note_sample


@dataclass
class Fetcher:
    """Reads, maps and collates the samples of a map-style data set.

    Seeding the generators for each sample costs more than a tiny model's step, so a data set can
    avoid it: with `deterministic = True`, or with `fetch_batch(indices, random)`, which returns
    a whole batch and draws only from the `CounterRandom`.
    """

    dataset: Any
    mapper: Callable[[Any], Any] | None = None
    collate_fn: Callable[[list[Any]], Any] | None = None

    @property
    def batched(self) -> bool:
        """Whether a batch is fetched in one call."""
        if self.mapper or self.collate_fn or implements(self.dataset, HasCollate):
            return False
        # A subclass that overrides __getitem__ alone expects it to be called.
        for ancestor in type(self.dataset).__mro__:
            if ancestor is TensorDataset or "fetch_batch" in vars(ancestor):
                return True
            if "__getitem__" in vars(ancestor):
                break
        return False

    def __call__(self, indices: torch.Tensor, random: CounterRandom) -> Any:
        dataset = self.dataset
        if self.batched:
            try:
                return self._fetch_whole(indices, random)
            except Exception as error:
                note_batch(error, indices.tolist())
                raise

        deterministic = implements(dataset, DeclaresDeterminism) and dataset.deterministic
        seed_each = self.mapper or not deterministic
        samples: list[Any] = []
        with preserved_cpu_generators():
            for index, seed in zip(indices.tolist(), random.seeds(), strict=True):
                if seed_each or not samples:  # the collate function may draw, too
                    seed_cpu_generators(seed)
                samples.append(self.fetch_one(index))
            try:
                return self.collate(samples)
            except Exception as error:
                note_batch(error, indices.tolist(), "collating")
                raise

    def try_sample(self, index: int, random: CounterRandom) -> None:
        """Fetch one sample as a call would, without collating it."""
        if self.batched:
            self._fetch_whole(torch.tensor([index]), random)
            return
        with preserved_cpu_generators():
            seed_cpu_generators(*random.seeds())
            self.fetch_one(index)

    def _fetch_whole(self, indices: torch.Tensor, random: CounterRandom) -> Any:
        if implements(self.dataset, FetchesBatches):
            return self.dataset.fetch_batch(indices, random)
        return [each.index_select(0, indices.to(each.device)) for each in self.dataset.tensors]

    def fetch_one(self, index: int | None, sample: Any = None) -> Any:
        """Read and map a sample. Without an `index`, map the given one."""
        try:
            sample = sample if index is None else self.dataset[index]
            return self.mapper(sample) if self.mapper else sample
        except Exception as error:
            note_sample(error, self.dataset, index, sample)
            raise

    def collate(self, samples: list[Any]) -> Any:
        if self.collate_fn is None and implements(self.dataset, HasCollate):
            return self.dataset.collate_fn(samples)
        return (self.collate_fn or default_collate)(samples)

    def map_and_collate(self, samples: list[Any]) -> Any:
        """Map and collate samples that a torch `DataLoader` has read."""
        return self.collate([self.fetch_one(None, sample) for sample in samples])
