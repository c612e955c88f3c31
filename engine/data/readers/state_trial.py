"""Short trial reads of an iterable data set with state, which leave it as it was."""

import copy
import itertools
import logging
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from engine.utils import preserved_random_state, report_progress
from engine.utils.random_state import seed_cpu_generators, snapshot_generators

from ..workers import start_iterator, worker_options
from .digests import digest
from .object_state import parts_of
from .stateful_loader import StatefulLoader

logger = logging.getLogger(__name__)

_FEWEST_SAMPLES = 8
_MOST_BYTES, _MOST_ITEMS = 2**26, 100_000


def continues_after_load(loader: DataLoader[Any]) -> bool:
    """Compare a few samples after `state_dict` with those that a new copy gives after a load.

    The data set of `loader` is not read. If it cannot be copied, it is assumed to continue.
    """
    try:
        with preserved_random_state():
            first, second = _trial_loader(loader), _trial_loader(loader)
            batches = iter(first)
            next(batches)
            second.load_state_dict(copy.deepcopy(first.state_dict()))
            restore_generators = snapshot_generators(())
            count = -(-_FEWEST_SAMPLES // (loader.batch_size or 1))
            expected = list(itertools.islice(batches, count))
            report_progress()
            batches = iter(second)
            restore_generators()
            return list(itertools.islice(batches, count)) == expected
    except Exception as error:  # if the data is at fault, the real pass reports that
        logger.debug("The state of the data set was not tested: %r", error)
        return True


def splits_over_workers(dataset: Any) -> bool:
    """Return whether two workers begin with different samples, given the same random state."""
    options: dict[str, Any] = {"worker_init_fn": _seed_alike, "generator": torch.Generator()}
    loader = DataLoader(dataset, None, num_workers=2, collate_fn=digest, **options)
    samples = list(itertools.islice(start_iterator(loader), _FEWEST_SAMPLES))
    return samples[::2] != samples[1::2]


def _seed_alike(worker: int) -> None:
    seed_cpu_generators(0)


def _trial_loader(loader: DataLoader[Any]) -> StatefulLoader:
    workers = min(loader.num_workers, 1)
    options = worker_options(loader, num_workers=workers, persistent_workers=False)
    dataset = loader.dataset if workers else copy_of(loader.dataset)
    options |= {"collate_fn": digest, "generator": torch.Generator()}
    return StatefulLoader(DataLoader(dataset, loader.batch_size, **options))


def copy_of(dataset: Any) -> Any:
    """Return a deep copy that shares large arrays, read-only. Raise if other parts are large."""
    shared = {}
    for part in parts_of(dataset, with_arrays=True).values():
        if isinstance(part, np.ndarray) and part.nbytes > _MOST_BYTES:
            view = shared[id(part)] = part.view()
            view.flags.writeable = False
        is_long = isinstance(part, list | tuple | dict) and len(part) > _MOST_ITEMS
        if is_long or (isinstance(part, torch.Tensor) and part.nbytes > _MOST_BYTES):
            raise MemoryError("The data set is too large to copy.")
    return copy.deepcopy(dataset, shared)
