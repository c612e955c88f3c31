"""The hook that saves checkpoints periodically."""

import dataclasses
import os
from contextlib import nullcontext
from typing import Any

from fvcore.common.checkpoint import Checkpointer

from engine import checkpoint, comm
from engine.checkpoint import DetectionCheckpointer
from engine.checkpoint.checkpointer import SaveOptions
from engine.checkpoint.sources import Source
from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.loop.period import Period
from engine.loop.stop import is_agreed
from engine.utils import InputError
from engine.utils.registry import is_built_in

from .checks import require_whole_model
from .writing import PeriodicWriter


@HOOK_REGISTRY.register()
class PeriodicCheckpointer(checkpoint.PeriodicCheckpointer, HookBase):
    """Saves every `period`, in the background.

    It also saves at the end, before an evaluation, on a signal, and when data fails to load.
    For an exact resume, register it on every rank, or pass `gather`.

    Args:
        gather: before each save, collect the trainer's state from all ranks, even those that lack
            this hook. The checkpointer then saves alone, so the model must not be sharded.
    """

    priority = Priority.CHECKPOINT
    same_on_all_ranks = True
    _timed_as = "saves"
    _saved_at = -1
    _periodic_saves = _saves_for_evaluation = 0

    def __init__(
        self,
        checkpointer: Checkpointer,
        period: int | str | Period,
        max_iter: int | None = None,
        max_to_keep: int | None = None,
        file_prefix: str = "model",
        *,
        gather: bool = False,
    ) -> None:
        self._gathers = gather
        self._period = Period.of(period)
        super().__init__(checkpointer, self._period.count, max_iter, max_to_keep, file_prefix)

    def before_train(self) -> None:
        require_whole_model(self)
        if self._gathers and self.trainer.strategy.sharded:
            raise InputError(
                f"Under {self.trainer.strategy.name}, no rank can save alone. Leave out gather."
            )
        self.max_iter = self.trainer.max_iter
        self._saved_at = self.trainer.finished_iter  # a resumed run's state is already on disk
        self._final_is_current = False

    def is_due(self) -> bool:
        """Return whether a period ends with the current step."""
        return self._period.is_due(self.trainer)

    def after_step(self) -> None:
        trainer = self.trainer
        self._wait(block=False)
        is_due = self.is_due()
        if not (is_due or trainer.is_last_step):
            return
        later = self._later_hooks()
        with trainer._marking_unfinished() if later else nullcontext():
            if is_due:
                self._periodic_saves += not trainer.is_last_step
                self.save_numbered(trainer.iter, self._options(background=True))
            if trainer.is_last_step:
                self.save_final(trainer.iter, self._options())
        self._wait(block=not all(is_built_in(type(hook)) for hook in later))  # it may read the file

    def save_numbered(
        self, iteration: int, options: SaveOptions, *, keep: bool = True, **extras: Any
    ) -> None:
        super().save_numbered(iteration, options, keep=keep, **extras)
        self._saved_at = iteration if keep else self._saved_at

    def save_final(self, iteration: int, options: SaveOptions, **extras: Any) -> None:
        super().save_final(iteration, options, **extras)
        self._final_is_current = True

    def _later_hooks(self) -> list[HookBase]:
        """Return those that run after this one, though they may change what a checkpoint holds."""
        hooks = self.trainer.hooks
        return [
            hook
            for hook in hooks[hooks.index(self) + 1 :]
            if hook.priority <= Priority.CHECKPOINT
            and not isinstance(hook, PeriodicWriter | PeriodicCheckpointer)
        ]

    def _saves_early(self) -> bool:
        """Return whether this may run before an evaluation. All ranks get the same answer."""
        return self._gathers or bool(self._later_hooks())

    def secure_progress(self) -> None:
        if self._saved_at == self.trainer.iter and self._saves_early():
            self._wait()  # this step's periodic checkpoint serves, and must be kept
        else:
            self._saves_for_evaluation += 1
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

    def _speed_advice(self) -> str:
        if self._saves_for_evaluation >= max(self._periodic_saves, 1):
            return (
                "Saves stand out, and each evaluation starts with one: evaluate less often "
                "(TEST.EVAL_PERIOD or TEST.EVAL_EPOCHS)."
            )
        key = "SOLVER.CHECKPOINT_EPOCHS" if self._period.in_epochs else "SOLVER.CHECKPOINT_PERIOD"
        return f"Saves stand out: save less often ({key})." if self._periodic_saves else ""

    # For recovery. All ranks must call these.

    def run_checkpointer(self) -> DetectionCheckpointer | None:
        """Return the checkpointer, if a load from its folder restores the trainer."""
        found = self.checkpointer or getattr(self.trainer, "checkpointer", None)  # in a stand-in
        if not (isinstance(found, DetectionCheckpointer) and found.save_dir):
            return None
        return found if self.trainer in found.checkpointables.values() else None

    def save_as_latest(self) -> None:
        """Save between two steps, or before the first. The file stays only if it is `protected`."""
        iteration = self.trainer.finished_iter
        self.save_numbered(iteration, self._options(), keep=iteration in self.protected)

    def fault_of(self, iteration: int) -> str:
        """Return why rank 0 cannot read the checkpoint of `iteration`, or `""` if it can."""
        self._wait()
        source, fault = Source(self._path_of(iteration)), ""
        try:
            if comm.is_main_process():
                source.read(source.local_path())
        except InputError as error:
            fault = str(error)
        return comm.broadcast(fault)

    def _path_of(self, iteration: int) -> str:
        checkpointer: Any = self.run_checkpointer()
        return os.path.join(checkpointer.save_dir, f"{self._name_of(iteration)}.pth")

    def return_to(self, iteration: int) -> None:
        """Load the checkpoint of `iteration`. The next save removes the later ones."""
        checkpointer: Any = self.run_checkpointer()
        saved = {*self._kept, *self._superseded}
        checkpointer.load_together(self._path_of(iteration))
        self._kept = [name for name in self._kept if name in saved]
        self._superseded = sorted(saved - {*self._kept})

    def _final_is_outdated(self) -> bool:
        """The final evaluation may change a hook's state, and stopping clears the request."""
        trainer = self.trainer
        has_evaluated = trainer.results is not None and not self._saves_early()
        outdated = has_evaluated or trainer.stop_reason is not None or not self._final_is_current
        return any(comm.all_gather(outdated)) if trainer.on_all_ranks(self) else outdated

    def _options(self, background: bool = False) -> SaveOptions:
        return SaveOptions(together=self.trainer.on_all_ranks(self), background=background)

    def _save(self, name: str, options: SaveOptions, **extras: Any) -> None:
        if self._gathers and options.together:
            state = self.trainer.gather_state_dict()
            options = dataclasses.replace(options, together=False)
            if self.checkpointer is None:  # this is a stand-in
                return
            owners = self.checkpointer.checkpointables
            extras |= {key: state for key, owner in owners.items() if owner == self.trainer}
        super()._save(name, options, **extras)

    def _stand_in(self) -> HookBase | None:
        # The stand-in could not follow a subclass that saves at other times.
        events = self.after_step, self.secure_progress, self.on_exception, self.after_train
        if not (self._gathers and all(map(is_built_in, events))):
            return None
        stand_in = PeriodicCheckpointer(None, self._period, gather=True)
        stand_in.priority = self.priority
        return stand_in

    def _wait(self, block: bool = True) -> None:
        if isinstance(self.checkpointer, DetectionCheckpointer):
            self.checkpointer.wait(block)
