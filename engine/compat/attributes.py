"""Keeps a project's attributes apart from those that Hookline's trainers have under the same name.

Detectron2's trainers have no `epoch` or `results`, so projects use such names for their own values.
Once a project has assigned one, its code reads its own value, and Hookline's code still Hookline's.
"""

import sys
from typing import Any

from engine import TrainerBase

NAMES = (
    *("accumulate_steps", "epoch", "error", "finished_epochs", "finished_iter", "hooks"),
    *("is_last_step", "loss_fn", "objective", "objectives", "precision", "results", "resumed"),
    *("step_result", "stop_reason", "strategy"),
)


def set_for_project(trainer: object, name: str, value: Any) -> None:
    """Set the value that the project's code reads."""
    vars(trainer)[f"{name} of the project"] = value


class SeparateAttribute:
    """A descriptor for one of `NAMES`, which tells the two kinds of code by the caller's module."""

    def __init__(self, name: str) -> None:
        self._name, self._of_project = name, f"{name} of the project"
        self._inherited = vars(TrainerBase).get(name)

    def __get__(self, trainer: Any, kind: Any = None) -> Any:
        if trainer is None:
            return self
        values = vars(trainer)
        if self._of_project in values and not _is_called_by_hookline():
            return values[self._of_project]
        if self._name in values:
            return values[self._name]
        if self._inherited is None:
            raise AttributeError(self._name)
        return self._inherited.__get__(trainer, kind)

    def __set__(self, trainer: Any, value: Any) -> None:
        if not _is_called_by_hookline():
            set_for_project(trainer, self._name, value)
        elif isinstance(self._inherited, property):
            self._inherited.__set__(trainer, value)
        else:
            vars(trainer)[self._name] = value


def _is_called_by_hookline() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith("engine.")
