"""The hook that saves checkpoints periodically."""

from fvcore.common.checkpoint import Checkpointer

from engine import checkpoint, comm
from engine.checkpoint import DetectionCheckpointer
from engine.checkpoint.checkpointer import SaveOptions
from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.loop.period import Period
from engine.loop.stop import is_agreed

from .checks import require_whole_model


@HOOK_REGISTRY.register()
class PeriodicCheckpointer(checkpoint.PeriodicCheckpointer, HookBase):
    """Saves every `period`, in the background.

    It also saves at the end, before an evaluation, on a signal, and when data fails to load.
    Register it on every rank so that a run resumes exactly. It also works on rank 0 alone.
    """

    priority = Priority.CHECKPOINT
    same_on_all_ranks = True

    def __init__(
        self,
        checkpointer: Checkpointer,
        period: int | str,
        max_iter: int | None = None,
        max_to_keep: int | None = None,
        file_prefix: str = "model",
    ) -> None:
        self._period = Period.of(period)
        super().__init__(checkpointer, self._period.count, max_iter, max_to_keep, file_prefix)

    def before_train(self) -> None:
        require_whole_model(self)
        self.max_iter = self.trainer.max_iter
        self._saved_at = self.trainer.finished_iter  # a resumed run's state is already on disk
        self._final_is_current = False

    def after_step(self) -> None:
        trainer = self.trainer
        self._wait(block=False)
        if self._period.is_due(trainer):
            self.save_numbered(trainer.iter, self._options(background=True))
            self._saved_at = trainer.iter
        if trainer.is_last_step:
            self.save_final(trainer.iter, self._options())
            self._final_is_current = True

    def secure_progress(self) -> None:
        self.save_numbered(self.trainer.iter, self._options(), keep=False)

    def on_exception(self, error: BaseException) -> None:
        if is_agreed(error):
            if self._saved_at != self.trainer.finished_iter:
                self.save_numbered(self.trainer.finished_iter, self._options())
            self._wait()

    def after_train(self) -> None:
        trainer = self.trainer
        if trainer.error is None and self._final_is_outdated():
            self.save_final(trainer.finished_iter, self._options())
        self._wait()

    def _final_is_outdated(self) -> bool:
        """The final evaluation may change a hook's state, and stopping clears the request."""
        trainer = self.trainer
        changed = trainer.results is not None or trainer.stop_reason is not None
        outdated = changed or not self._final_is_current
        return any(comm.all_gather(outdated)) if trainer.on_all_ranks(self) else outdated

    def _options(self, background: bool = False) -> SaveOptions:
        return SaveOptions(together=self.trainer.on_all_ranks(self), background=background)

    def _wait(self, block: bool = True) -> None:
        if isinstance(self.checkpointer, DetectionCheckpointer):
            self.checkpointer.wait(block)
