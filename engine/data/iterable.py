"""Loaders for data that sets its own order: iterable data sets and users' samplers."""

from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from engine.protocols import Stateful, implements

from .fetching import Fetcher


class PlainLoader(DataLoader[Any]):
    """A torch `DataLoader` that maps and collates as `fetcher` does."""

    dataset: Any

    def __init__(self, fetcher: Fetcher, **options: Any) -> None:
        if not options["num_workers"]:
            options["prefetch_factor"] = None
        super().__init__(
            fetcher.dataset,
            collate_fn=fetcher.map_and_collate,
            persistent_workers=options["num_workers"] > 0,
            generator=torch.Generator().manual_seed(torch.initial_seed()),
            **options,
        )
        self.fetcher = fetcher


class StatefulLoader(PlainLoader):
    """Saves the state of its data set, which is therefore read without workers."""

    def __init__(self, fetcher: Fetcher, **options: Any) -> None:
        super().__init__(fetcher, **options | {"num_workers": 0})

    def state_dict(self) -> Any:
        return self.dataset.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.dataset.load_state_dict(state)


def plain_loader(fetcher: Fetcher, **options: Any) -> PlainLoader:
    """Return a `StatefulLoader` for an iterable data set with state, or else a `PlainLoader`."""
    dataset = fetcher.dataset
    stateful = isinstance(dataset, IterableDataset) and implements(dataset, Stateful)
    return (StatefulLoader if stateful else PlainLoader)(fetcher, **options)
