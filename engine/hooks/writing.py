"""The hook that runs the event writers."""

from collections.abc import Iterable
from contextlib import ExitStack

from engine.events import CommonMetricPrinter, EventWriter
from engine.events.writers import ScalarWriter
from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.utils import InputError
from engine.utils.errors import warn_once
from engine.utils.explaining import is_explaining


@HOOK_REGISTRY.register()
class PeriodicWriter(HookBase):
    """Runs `writers` every `period` iterations, after each evaluation, and at the end.

    A writer that raises `OSError` gets one warning, and is called again the next time.
    """

    priority = Priority.WRITER

    def __init__(self, writers: Iterable[EventWriter], period: int = 20) -> None:
        self._writers = list(writers)
        self._period = self.loss_period = period
        if period < 1 or not all(isinstance(writer, EventWriter) for writer in self._writers):
            raise InputError("PeriodicWriter takes a list of EventWriters and a period above 0.")
        if is_explaining():  # a tracker would take the replay for a run
            self._writers = [w for w in self._writers if isinstance(w, CommonMetricPrinter)]
        self._ready = False
        self._every_step = [w for w in self._writers if hasattr(w, "after_step")]
        for writer in self._writers:
            if isinstance(writer, ScalarWriter):
                writer.period = period

    def set_length(self, max_iter: int) -> None:
        """Tell the console's writer that the run has another length than it was built for."""
        for writer in self._writers:
            if isinstance(writer, CommonMetricPrinter):
                writer.set_length(max_iter)

    def before_train(self) -> None:
        if self.trainer.resumed:
            self._rewind(self.trainer.start_iter)
        self.trainer.storage.keep_history("total_loss", self._period)
        self._ready = True

    def after_rollback(self) -> None:
        self._rewind(self.trainer.iter + 1)

    def _rewind(self, next_iter: int) -> None:
        for writer in self._writers:
            _call(writer, "rewind", next_iter - bool(self.trainer.unfinished_hook))

    def after_step(self) -> None:
        trainer = self.trainer
        for writer in self._every_step:
            _call(writer, "after_step")
        due = (trainer.iter + 1) % self._period == 0 or trainer.is_last_step
        if due or trainer.storage.write_requested_at == trainer.iter:
            self._write()

    def after_train(self) -> None:
        with ExitStack() as closing:
            for writer in self._writers:
                closing.callback(_call, writer, "close")
            if self._ready:  # a launch that failed before the rewind would repeat iterations
                self._write()

    def _speed_advice(self) -> str:
        if self.trainer.finished_iter - self.trainer.start_iter < self._period:
            return ""  # the write at the end may have been the only one
        return "The hook PeriodicWriter stands out: write less often (LOG_PERIOD)."

    def _write(self) -> None:
        for writer in self._writers:
            _call(writer, "write")


def _call(writer: EventWriter, method: str, *args: int) -> None:
    try:
        getattr(writer, method)(*args)
    except OSError as error:
        warn_once(f"{type(writer).__name__} failed", error)
