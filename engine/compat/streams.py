"""Saves the positions of all training loaders, also of those that a script iterates over itself."""

import logging
import weakref
from typing import Any

logger = logging.getLogger(__name__)


class Streams:
    """The loaders that are built before the first update. Their order tells them apart."""

    def __init__(self) -> None:
        self._loaders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._count = self._others = 0
        self._saved: dict[int, Any] = {}
        self._resumed_at = 0
        self._has_trainer = self._has_updated = False

    def add(self, loader: Any) -> None:
        loader.seeds_generators = not self._has_trainer
        if not self._has_updated:
            self._loaders[self._count] = loader
            self._count += 1
            self._move_without_trainer()

    def add_other(self) -> None:
        """Count a loader of Detectron2's, which has no position."""
        self._others += 1

    def expect_trainer(self) -> None:
        """A trainer saves the random state, and calls `move` once it has started its own loader."""
        self._has_trainer = True
        for loader in self._loaders.values():
            loader.seeds_generators = False

    def resume_at(self, iteration: int) -> None:
        """Without a trainer, a loader with no saved position has given a batch per iteration."""
        self._resumed_at = iteration
        self._move_without_trainer()

    def move(self) -> None:
        """Give the loaders their saved positions, unless the trainer has already got there."""
        for number in self._saved.keys() & self._loaders.keys():
            loader, state = self._loaders[number], self._saved.pop(number)
            if not loader.position:
                loader.load_state_dict(state)

    def _move_without_trainer(self) -> None:
        if self._has_trainer:
            return
        for number, loader in self._loaders.items():
            if number not in self._saved and not loader.position:
                loader.position = self._resumed_at * loader.stride
        self.move()

    def on_update(self) -> None:
        """Call this at each update. At the first, it warns if the resume cannot be exact."""
        is_first, self._has_updated = not self._has_updated, True
        has_other = self._others > self._has_trainer or not (self._has_trainer or self._count)
        if is_first and has_other and self._resumed_at:
            logger.warning(
                "The resume may not be exact. A loader that is not Hookline's stream starts from "
                "its beginning, unless it is the trainer's own."
            )

    def state_dict(self) -> dict[int, Any]:
        return {n: loader.state_dict() for n, loader in self._loaders.items()} | self._saved

    def load_state_dict(self, state: dict[int, Any]) -> None:
        self._saved = dict(state)
