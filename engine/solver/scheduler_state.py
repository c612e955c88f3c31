"""Saves and loads any scheduler, so that an edit takes effect on a resume.

The state of a torch scheduler includes its settings, so loading it would undo an edit. An edited
scheduler is instead stepped from its start to the checkpoint's iteration.
"""

import bisect
import copy
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from engine.utils import InputError

from .grouping import Group
from .scheduler_groups import (
    RELATIVE,
    children,
    follow_optimizer,
    leaves,
    resize_lists,
    update_cycles,
)
from .schedules import LRMultiplier

logger = logging.getLogger(__name__)

_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")
_PROGRESS = {
    *("last_epoch", "_step_count", "_last_lr", "T_cur", "T_i"),
    *("_is_initial", "_get_lr_called_within_step", "verbose"),
}
_CYCLE_KEYS = ("max_lr", "min_lr", "base_momentum", "max_momentum")


class SchedulerState:
    """The state of `scheduler`, which may be None. Create this before it is stepped or loaded.

    Args:
        replaces: the state of the scheduler that the launch began with, if this is another.
    """

    def __init__(self, scheduler: Any, replaces: "SchedulerState | None" = None) -> None:
        self.scheduler = scheduler
        self._is_generic = not isinstance(scheduler, LRMultiplier | ReduceLROnPlateau | None)
        self._built_with: Any = _settings(scheduler.state_dict()) if self._is_generic else None
        self._is_replacement = replaces is not None
        if replaces:  # the next launch begins with that one again, which is no edit
            self._built_with = replaces._built_with

    def state_dict(self) -> dict[str, Any]:
        return {} if self.scheduler is None else self.scheduler.state_dict()

    def record(self, groups: list[Group]) -> dict[str, Any]:
        """Return what `load` needs besides the state to recognize an edit."""
        record = {"kind": self._kind(), "built_with": self._built_with}
        return record | {"probe": self._probe(groups), "is_replacement": self._is_replacement}

    def load(
        self,
        state: dict[str, Any],
        record: Mapping[str, Any],
        groups: list[Group],
        iterations: int,
        is_alone: bool,
    ) -> None:
        """Load `state`, after the optimizer's.

        Args:
            record: what `record` returned. Version 0.1 saved none.
            iterations: how many the run has finished.
            is_alone: no other scheduler changes these groups.
        """
        scheduler = self.scheduler
        is_same_kind = record.get("kind", self._kind()) == self._kind()
        steps = _steps_taken(state, iterations)
        if record.get("is_replacement") and not is_same_kind:
            logger.warning(
                "The run replaced its scheduler with a %s, but this launch has a %s. To go on with "
                "the former, build it before the checkpoint is loaded.",
                *(record["kind"], self._kind()),
            )
        if scheduler is None:
            for group in groups if state else ():
                group["lr"] = group.get("initial_lr", group["lr"])
            return
        update_cycles(groups)
        resize_lists(scheduler, groups)
        follow_optimizer(scheduler, state, groups)
        if isinstance(scheduler, LRMultiplier):
            scheduler.load_state_dict(state if is_same_kind else {"last_epoch": steps})
        elif isinstance(scheduler, ReduceLROnPlateau):
            if is_same_kind and state.get("mode") == scheduler.mode:
                scheduler.load_state_dict({key: state[key] for key in _PLATEAU_PROGRESS})
            scheduler._last_lr = [group["lr"] for group in groups]
        elif not (is_same_kind and self._load_if_same_schedule(state, record, groups)):
            self._require_replayable(groups, is_alone)
            self._replay(groups, steps)

    def _load_if_same_schedule(
        self, state: dict[str, Any], record: Mapping[str, Any], groups: list[Group]
    ) -> bool:
        scheduler = self.scheduler
        if not record and not isinstance(scheduler, LRScheduler):
            scheduler.load_state_dict(state)  # nothing tells its settings from its progress
            return True
        built = scheduler.state_dict()
        then, now = record.get("built_with"), _settings(built)
        is_unedited = then == self._built_with or _settings(state) == now
        # The optimizer's state has scaled the rates, and this keeps a hook's changes to them.
        is_rescaled = _settings(state, "base_lrs") == _settings(built, "base_lrs") and all(
            isinstance(each, RELATIVE) and _starts_from(each, groups) for each in leaves(scheduler)
        )
        if not (is_unedited or is_rescaled):
            return False
        built = copy.deepcopy(built) if isinstance(scheduler, LRScheduler) else built
        scheduler.load_state_dict(state)
        if record.get("probe", self._probe(groups)) != self._probe(groups):
            scheduler.load_state_dict(built)
            return False
        if is_unedited:
            self._built_with = then or self._built_with
        else:
            for each in leaves(scheduler):
                each.base_lrs = [group["initial_lr"] for group in groups]
        return True

    def _require_replayable(self, groups: list[Group], is_alone: bool) -> None:
        if not all(isinstance(each, LRScheduler) for each in leaves(self.scheduler)):
            reason = "it is not a torch LRScheduler"
        elif not is_alone:
            reason = "another scheduler changes the same rates. Join them in a ChainedScheduler"
        elif any(
            isinstance(each, lr_scheduler.OneCycleLR) and not _starts_from(each, groups)
            for each in leaves(self.scheduler)
        ):
            reason = "its rates are in the state of an optimizer that is not the trainer's"
        else:
            return
        raise self._refusal(reason)

    def _replay(self, groups: list[Group], steps: int) -> None:
        scheduler = self.scheduler
        for group, rate in zip(groups, next(leaves(scheduler)).base_lrs, strict=True):
            group["lr"], group["initial_lr"] = rate * 1, rate * 1  # a tensor is copied
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch expects a step of the optimizer first
            try:
                _restart(scheduler)
                for _ in range(steps):
                    scheduler.step()
            except (ValueError, ZeroDivisionError) as error:
                raise self._refusal(f"it cannot take the run's {steps} steps ({error})") from error
        logger.info(
            "The schedule has changed. From here on the rates are those of the new %s, which gives "
            "%.5g after %d steps.",
            *(self._kind(), groups[0]["lr"], steps),
        )

    def _refusal(self, reason: str) -> InputError:
        return InputError(
            f"The settings of {self._kind()} are not the checkpoint's, and the edit cannot take "
            f"effect: {reason}. Undo it, or start a new run with MODEL.WEIGHTS."
        )

    def _kind(self) -> str:
        def name(scheduler: Any) -> str:
            inner = ", ".join(map(name, children(scheduler)))
            return type(scheduler).__name__ + (f"({inner})" if inner else "")

        return name(self.scheduler)

    def _probe(self, groups: list[Group]) -> Any:
        """Return the settings that no state dict has: functions' values, and the groups' own."""
        if not self._is_generic:
            return None
        values: list[Any] = [[group.get(key) for key in _CYCLE_KEYS] for group in groups]
        for each in leaves(self.scheduler):
            if isinstance(each, lr_scheduler.LambdaLR | lr_scheduler.MultiplicativeLR):
                values += [f(each.last_epoch) for f in each.lr_lambdas if each.last_epoch > 0]
        return _settings(values)


def _settings(state: Any, *ignored: str) -> Any:
    """Return `state` in plain values, without the entries that change with each step."""
    if isinstance(state, Mapping):
        kept = {
            str(key): value for key, value in state.items() if key not in (*_PROGRESS, *ignored)
        }
        return {key: _settings(value, *ignored) for key, value in kept.items()}
    if isinstance(state, list | tuple):
        return [_settings(item, *ignored) for item in state]
    if isinstance(state, torch.Tensor | np.ndarray | np.generic):
        return state.tolist()
    return state if isinstance(state, str | int | float | None) else type(state).__name__


def _steps_taken(state: Mapping[str, Any], iterations: int) -> int:
    if "last_epoch" in state and "num_bad_epochs" not in state:  # a plateau counts evaluations
        return state["last_epoch"]
    return (
        _steps_taken(state["_schedulers"][0], iterations) if "_schedulers" in state else iterations
    )


def _starts_from(scheduler: Any, groups: list[Group]) -> bool:
    return scheduler.base_lrs == [group.get("initial_lr") for group in groups]


def _restart(scheduler: Any) -> None:
    """Do again what the constructor did, once the groups have their initial rates."""
    if isinstance(scheduler, lr_scheduler.ChainedScheduler):
        for child in children(scheduler):
            _restart(child)
        return
    for each in leaves(scheduler):
        each.last_epoch = -1
        if isinstance(each, lr_scheduler.CosineAnnealingWarmRestarts):
            each.T_cur, each.T_i = 0, each.T_0
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        scheduler.last_epoch = 0
        scheduler = children(scheduler)[bisect.bisect_right(scheduler._milestones, 0)]
    if isinstance(scheduler, lr_scheduler.SequentialLR):
        _restart(scheduler)
    else:
        scheduler._initial_step()
