"""What the replacements of Detectron2's classes and functions share within one process."""

import weakref
from typing import Any

from engine import comm
from engine.utils import report_progress

from .settings import Settings
from .streams import Streams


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

    def on_update(self, *_: object) -> None:
        """Each optimizer calls this before its step."""
        report_progress()  # a loop without a trainer reports none
        self.streams.on_update()
        if comm.is_main_process():  # the other ranks may have no writers
            self.settings.require_applied()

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
