"""What the replacements of Detectron2's classes and functions share within one process."""

import weakref
from collections import Counter
from typing import Any

from .settings import Settings


class Streams:
    """The positions of all training loaders, also of those that a script iterates over itself.

    A loader is recognized in the next launch by its seed and its size.
    """

    def __init__(self) -> None:
        self._loaders: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._counts: Counter[str] = Counter()
        self._saved: dict[str, int] = {}
        self._saved_batches = 0
        self._has_trainer = False

    def add(self, loader: Any) -> None:
        name = f"{loader.sampler.seed}/{loader.epoch_size}"
        self._counts[name] += 1
        self._loaders[f"{name}/{self._counts[name]}"] = loader
        loader.seeds_generators = not self._has_trainer
        self._move_without_trainer()

    def expect_trainer(self) -> None:
        """A trainer saves the random state, and calls `move` once it has started its own loader."""
        self._has_trainer = True
        for loader in self._loaders.values():
            loader.seeds_generators = False

    def move(self) -> None:
        """Give the loaders their loaded positions, unless the trainer has already got there."""
        for name in self._saved.keys() & self._loaders.keys():
            loader, position = self._loaders[name], self._saved.pop(name)
            loader.position = loader.position or position

    def pass_over(self, batches: int) -> None:
        """Resume from a checkpoint of Detectron2's, which tells only the number of iterations."""
        self._saved_batches = batches
        self._move_without_trainer()

    def _move_without_trainer(self) -> None:
        if not self._has_trainer:
            self.move()
            for loader in self._loaders.values():
                loader.position = loader.position or self._saved_batches * loader.stride

    def state_dict(self) -> dict[str, int]:
        return {name: loader.position for name, loader in self._loaders.items()} | self._saved

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._saved = dict(state)
        self._move_without_trainer()


class Job:
    """The state of the running script.

    Attributes:
        script: its path.
        keep_loader: Detectron2 builds the training loaders.
        evaluates_only: it was started with `--eval-only`.
        has_writer: it has built a `PeriodicWriter`.
        eval_period: that of its first periodic `EvalHook`.
        micro_batches: how many batches of the training loaders make one update.
        trainers, checkpointers: those that it has built.
    """

    def __init__(self) -> None:
        self.script = ""
        self.keep_loader = self.evaluates_only = self.has_writer = False
        self.eval_period = 0
        self.micro_batches = 1
        self.settings = Settings()
        self.streams = Streams()
        self.trainers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.checkpointers: weakref.WeakSet[Any] = weakref.WeakSet()

    def add_trainer(self, trainer: Any) -> None:
        self.trainers.add(trainer)
        self.streams.expect_trainer()

    def outermost(self, trainer: Any) -> Any:
        """Return the trainer whose `_trainer` is `trainer`, or else `trainer` itself."""
        others = (each for each in self.trainers if each != trainer)
        owners = (each for each in others if getattr(each, "_trainer", None) == trainer)
        return next(owners, trainer)

    def checkpointer_of(self, trainer: Any) -> Any:
        """Return the checkpointer that saves `trainer`, if any."""
        savers = (each for each in self.checkpointers if trainer in each.checkpointables.values())
        return getattr(trainer, "checkpointer", None) or next(savers, None)


job = Job()  # global because Detectron2's signatures have no room for it
