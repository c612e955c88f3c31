"""Loaders for data that sets its own order: iterable data sets and users' samplers."""

from typing import Any

import torch
from torch.utils.data import DataLoader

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
