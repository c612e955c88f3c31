"""Turning any loader into an endless iterator of batches on the device."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from engine import comm
from engine.protocols import HasEpochSize, SetsEpoch, Stateful, implements
from engine.utils import InputError, report_progress, to_device
from engine.utils.state_copy import StateCopy

from .loaders import TrainLoader
from .workers import start_iterator

logger = logging.getLogger(__name__)


def make_feed(
    loader: Iterable[Any],
    device: torch.device,
    epoch: int = 0,
    guard: AbstractContextManager[None] | None = None,
) -> "Feed":
    """Return the feed for `loader`.

    Args:
        epoch: where to start, for a loader that does not count epochs itself.
        guard: a context to enter around the loading of each batch.
    """
    kind = StreamFeed if isinstance(loader, TrainLoader) else Feed
    return kind(loader, device, epoch, guard or nullcontext())


class Feed:
    """Iterates over `loader` repeatedly, and calls `set_epoch` before each pass.

    Attributes:
        needs_generators: whether an exact `rewind` needs the random generators to be restored too.
    """

    def __init__(
        self, loader: Any, device: torch.device, epoch: int, guard: AbstractContextManager[None]
    ) -> None:
        self.loader = loader
        self._device = device
        self._guard = guard
        self._iterator: Iterator[Any] | None = None
        self._passes = epoch
        self._taken = 0  # in this pass
        self._mark = self._copied_at = (epoch, 0)
        is_stateful = implements(loader, Stateful)
        self._copy = StateCopy(loader.state_dict, keeps_large=True) if is_stateful else None
        self.needs_generators = is_stateful  # without a state, no resume is exact
        self._to_restore: dict[str, Any] | None = None  # a state that `start` has yet to reach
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
            state, self._to_restore = self._to_restore, None
            if state:
                self.loader.load_state_dict(state["loader"])
            batch_sampler = getattr(self.loader, "batch_sampler", None)
            parts: list[Any] = [self.loader, batch_sampler, getattr(batch_sampler, "sampler", None)]
            parts += [getattr(self.loader, name, None) for name in ("sampler", "dataset")]
            for part in {id(part): part for part in parts}.values():
                if implements(part, SetsEpoch):
                    part.set_epoch(self._passes)
            self._iterator = start_iterator(self.loader)
            for _ in itertools.islice(self._iterator, state["replay"] if state else 0):
                report_progress()
        return self._iterator

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        with self._guard:
            return self._load()

    def _load(self) -> Any:
        for _ in range(2):  # the rest of this pass, then a new one
            for batch in self.start():
                self._taken += 1
                return to_device(batch, self._device)
            self._iterator, self._passes, self._taken = None, self._passes + 1, 0
        raise InputError(
            "The training loader yields no batch. Check that the data is not empty or, with "
            "drop_last, smaller than a batch; a generator must last as long as the training."
        )

    def mark(self) -> None:
        """Record the position for `rewind`. Call this once in each step."""
        self._mark = (self._passes, self._taken)
        if self._copy and self._iterator is not None:
            self._copy.update(force=self._copied_at[0] != self._passes)
            if self._copy.is_current:
                self._copied_at = self._mark

    def rewind(self) -> None:
        """Return to the marked position, after a batch may have failed to load.

        If the copy of the loader's state is older than the mark, `start` replays the batches since.
        """
        self._iterator, (self._passes, self._taken) = None, self._mark
        if self._copy and self._copy.state is not None:
            self._to_restore = {
                "passes": self._passes,
                "taken": self._taken,
                "loader": self._copy.state,
                "replay": self._taken - self._copied_at[1],
            }
        elif self._copy:
            logger.warning("The loader's state cannot be copied, so the resume is not exact.")

    def state_dict(self) -> dict[str, Any]:
        if self._to_restore:
            return self._to_restore
        if not implements(self.loader, Stateful):
            return {"passes": self.epoch, "taken": 0}
        return {"passes": self._passes, "taken": self._taken, "loader": self.loader.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._iterator, self._passes, self._taken = None, state["passes"], state["taken"]
        self._to_restore = None
        if "loader" not in state or not implements(self.loader, Stateful):
            logger.warning("The loader has no state_dict, so its epoch starts again: not exact.")
        elif state.get("replay"):
            self._to_restore = state
        else:
            self.loader.load_state_dict(state["loader"])


class StreamFeed(Feed):
    """A `TrainLoader` is already endless, has a position, and moves its batches to the device."""

    def __init__(self, loader: Any, device: torch.device, *options: Any) -> None:
        super().__init__(loader, device, *options)
        loader.device = device
        self.needs_generators = False
        self.mark()

    @property
    def epoch(self) -> int:
        return self.loader.position // self.loader.sampler.epoch_size

    def start(self) -> Iterator[Any]:
        if self._iterator is None:
            self._iterator = iter(self.loader)
        return self._iterator

    def _load(self) -> Any:
        return next(self._iterator or self.start())

    def mark(self) -> None:
        self._marked_position = self.loader.position

    def rewind(self) -> None:
        self._iterator, self.loader.position = None, self._marked_position
