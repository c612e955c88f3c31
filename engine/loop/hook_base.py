"""The base class of hooks, and their registry."""

import difflib
import logging
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any

from torch import nn

from engine.utils import InputError, Registry

logger = logging.getLogger(__name__)

HOOK_REGISTRY = Registry("hook")

EVENTS = (
    "before_train",
    "before_epoch",
    "before_step",
    "after_backward",
    "after_step",
    "after_epoch",
    "after_train",
    "after_rollback",
    "on_exception",
)

# The names of the events in other frameworks.
_FOREIGN_NAMES = {
    "before_train": ("before_run", "on_train_start", "on_train_begin", "on_fit_start"),
    "before_epoch": ("before_train_epoch", "on_epoch_start", "on_train_epoch_start"),
    "before_step": ("before_iter", "before_train_iter", "on_train_batch_start"),
    "after_backward": ("on_after_backward",),
    "after_step": ("after_iter", "after_train_iter", "on_step_end", "on_train_batch_end"),
    "after_epoch": ("after_train_epoch", "on_epoch_end", "on_train_epoch_end"),
    "after_train": ("after_run", "on_train_end", "on_fit_end"),
}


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
            before_epoch        if the step starts an epoch
            before_step
            (forward, backward) after_backward (clip, update)
            after_step
            after_epoch         if the step finished an epoch
        on_exception            if anything raised
        after_train             always

    Attributes:
        trainer: the trainer, from registration on.
        priority: any number; see `Priority`.
        runs_on_all_ranks: True declares that every rank registers this hook, which is checked.
            False declares that it must never be matched with another rank's. By default, hooks are
            matched by class and settings. `trainer.on_all_ranks` gives the result.
        same_on_all_ranks: `state_dict` is equal on all ranks, so only rank 0's is saved.
        loss_period: the losses are averaged over the ranks at least this often.
    """

    trainer: Any = None
    priority: float = Priority.USER
    runs_on_all_ranks: bool | None = None
    same_on_all_ranks = False
    loss_period = 0
    _timed_as = "hooks"  # its part in the line that says where the time went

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
        """At the end, even after a failure. `trainer.error` is then the exception."""

    def after_rollback(self) -> None:
        """The run is back at the end of `trainer.iter`, with the hooks' states of that time."""

    def on_exception(self, error: BaseException) -> None:
        """Training has failed or was interrupted.

        Other ranks may be gone, so start a collective only if `error` has `agreed` set to True.
        """

    def state_dict(self) -> dict[str, Any]:
        """Return the state to save in checkpoints. Each rank's is saved."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` returned."""
        raise NotImplementedError(f"{type(self).__name__} has state_dict but no load_state_dict.")

    def secure_progress(self) -> None:
        """Save a checkpoint now, because something that may fail comes next."""

    def around_evaluation(self) -> AbstractContextManager[Any]:
        """Return a context for each evaluation and best-model save, such as to swap weights."""
        return nullcontext()

    def before_eval_only(self, model: nn.Module, state: dict[str, Any] | None) -> None:
        """After `--eval-only` has loaded `model`. `state` is this hook's state in that file."""

    def _speed_advice(self) -> str:
        """Return what to try if this hook took much of the time, or `""` if nothing would help."""
        return f"The hook {type(self).__name__} stands out: make it faster, or run it less often."

    def _stand_in(self) -> "HookBase | None":
        """If rank 0 alone has this hook, return one that joins its collectives on other ranks."""
        return None


def check_hook(hook: object) -> None:
    """Raise if `hook` is not a hook, and warn about methods that look like misspelled events."""
    if not isinstance(hook, HookBase):
        wanted = "an instance of it" if isinstance(hook, type) else "a subclass of HookBase"
        raise InputError(f"{hook!r} is not a hook. Register {wanted}.")
    kind = type(hook)
    for name in dir(kind):
        if name[0] == "_" or hasattr(HookBase, name) or not callable(getattr(kind, name, None)):
            continue
        near = [event for event, names in _FOREIGN_NAMES.items() if name in names]
        near += difflib.get_close_matches(name.lower(), [*EVENTS, "state_dict"], 1, cutoff=0.85)
        if near:
            logger.warning("%s.%s is never called. Did you mean %s?", kind.__name__, name, near[0])
    if overrides(hook, "state_dict") and not overrides(hook, "load_state_dict"):
        raise InputError(f"{kind.__name__} has state_dict, so it needs load_state_dict too.")


def overrides(hook: HookBase, name: str) -> bool:
    """Return whether the hook's class, or the hook itself, replaces the method `name`."""
    return getattr(getattr(hook, name), "__func__", None) is not getattr(HookBase, name)
