"""What a hook is."""

from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any

from torch import nn

EVENTS = (
    "before_train",
    "before_epoch",
    "before_step",
    "after_backward",
    "after_step",
    "after_epoch",
    "after_train",
    "on_exception",
)


class Priority(IntEnum):
    """Hooks run in rising order of priority, and ties in the order of registration."""

    TIMER = 10
    SCHEDULER = 20
    WEIGHTS = 30
    EVALUATION = 40
    USER = 50
    SELECTION = 60
    CHECKPOINT = 70
    WRITER = 80


class HookBase:
    """Code that runs at the events of training. Override those that you need.

    ::

        before_train
        for each iteration:
            before_epoch        if the step opens an epoch
            before_step
            (forward, backward) after_backward (clip, update)
            after_step
            after_epoch         if the step closed an epoch
        on_exception            if anything raised
        after_train             always

    Attributes:
        trainer: the trainer, from registration on.
        priority: any number; see `Priority`.
        same_on_all_ranks: promises that `state_dict` is, so that only rank 0's copy is looked at.
        loss_period: the hook wants the losses averaged over the ranks at this period.
    """

    trainer: Any = None
    priority: float = Priority.USER
    same_on_all_ranks = False
    loss_period = 0

    def before_train(self) -> None:
        """Once in each launch, after any saved state has been loaded."""

    def before_epoch(self) -> None:
        """Before the first step of epoch `trainer.epoch`."""

    def before_step(self) -> None:
        """Before iteration `trainer.iter` takes its data."""

    def after_backward(self) -> None:
        """The gradients are averaged over the ranks and unscaled, but not yet clipped."""

    def after_step(self) -> None:
        """The weights are updated, and the step's losses can be read from `trainer.storage`."""

    def after_epoch(self) -> None:
        """Right after this hook's `after_step`, if the step used the last of `trainer.epoch`."""

    def after_train(self) -> None:
        """At the end, also of a run that failed; `trainer.error` then says why."""

    def on_exception(self, error: BaseException) -> None:
        """Training has failed or was interrupted. Start no collective: the others may be gone."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should hold for this hook. Each rank's is saved."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take back what `state_dict` returned."""
        raise NotImplementedError(f"{type(self).__name__} has state_dict but no load_state_dict.")

    def secure_progress(self) -> None:
        """For checkpoint hooks: something that may fail comes next, so save now."""

    def around_evaluation(self) -> AbstractContextManager[Any]:
        """A context for each evaluation and each save of the best model, as to swap weights in."""
        return nullcontext()

    def before_eval_only(self, model: nn.Module, state: dict[str, Any] | None) -> None:
        """`--eval-only` has loaded `model`, and `state` is this hook's in that checkpoint."""
