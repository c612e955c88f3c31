"""Turning any loader into an endless iterator of batches on the device."""

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from engine import comm
from engine.protocols import HasEpochSize, SetsEpoch, Stateful, implements
from engine.utils import InputError, to_device

from .loaders import TrainLoader
from .workers import start_iterator

logger = logging.getLogger(__name__)


def make_feed(loader: Iterable[Any], device: torch.device, epoch: int = 0) -> "Feed":
    """Return the feed for `loader`. One that does not count epochs itself starts at `epoch`."""
    if isinstance(loader, TrainLoader):
        return StreamFeed(loader, device)
    return Feed(loader, device, epoch)


class Feed:
    """Iterates over `loader` repeatedly, and calls `set_epoch` before each pass."""

    def __init__(self, loader: Any, device: torch.device, epoch: int = 0) -> None:
        self.loader = loader
        self._device = device
        self._iterator: Iterator[Any] | None = None
        self._passes = epoch
        self._taken = 0  # in this pass
        try:
            self._length: int | None = len(loader)
        except TypeError:
            self._length = None

    @property
    def epoch(self) -> int:
        """The number of finished epochs. Without a length, the end of one is noticed late."""
        return self._passes + (0 < self._taken == self._length)

    def ends_epochs_together(self) -> bool:
        """Return whether all ranks' epochs have one known length. All ranks must call this."""
        loader = self.loader
        length = loader.epoch_size if implements(loader, HasEpochSize) else self._length
        lengths = comm.all_gather(length)
        return len(lengths) == 1 or (len(set(lengths)) == 1 and None not in lengths)

    def start(self) -> Iterator[Any]:
        """Return the loader's iterator, and create it if there is none."""
        if self._iterator is None:
            batch_sampler = getattr(self.loader, "batch_sampler", None)
            parts: list[Any] = [self.loader, batch_sampler, getattr(batch_sampler, "sampler", None)]
            parts += [getattr(self.loader, name, None) for name in ("sampler", "dataset")]
            for part in {id(part): part for part in parts}.values():
                if implements(part, SetsEpoch):
                    part.set_epoch(self._passes)
            self._iterator = start_iterator(self.loader)
        return self._iterator

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        for _ in range(2):  # the rest of this pass, then a new one
            for batch in self.start():
                self._taken += 1
                return to_device(batch, self._device)
            self._iterator, self._passes, self._taken = None, self._passes + 1, 0
        raise InputError(
            "The training loader yields no batch. Check that the data is not empty or, with "
            "drop_last, smaller than a batch; a generator must last as long as the training."
        )

    def state_dict(self) -> dict[str, Any]:
        if not implements(self.loader, Stateful):
            return {"passes": self.epoch, "taken": 0}
        return {"passes": self._passes, "taken": self._taken, "loader": self.loader.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._iterator, self._passes, self._taken = None, state["passes"], state["taken"]
        if "loader" in state and implements(self.loader, Stateful):
            self.loader.load_state_dict(state["loader"])
        else:
            logger.warning("The loader has no state_dict, so its epoch starts again: not exact.")


class StreamFeed(Feed):
    """A `TrainLoader` is already endless, has a position, and moves its batches to the device."""

    def __init__(self, loader: TrainLoader, device: torch.device) -> None:
        super().__init__(loader, device)
        loader.device = device

    @property
    def epoch(self) -> int:
        return self.loader.position // self.loader.sampler.epoch_size

    def start(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = iter(self.loader)
        return self._iterator

    def __next__(self) -> Any:
        return next(self._iterator or self.start())
