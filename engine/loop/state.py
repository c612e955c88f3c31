"""The progress of training, and the outcome of one step."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch


@dataclass
class TrainState:
    """Where training is. The trainer's attributes of the same names are views of this.

    Attributes:
        iter: the current iteration.
        step_finished: whether the update of `iter` is complete.
        epoch: the epoch in which `iter` began, from 0.
        finished_epochs: the number of epochs whose data has all been used.
        unfinished_hook: the key of the hook in whose `after_step` the state was saved, such as an
            evaluation. A resumed run first completes that `after_step`, from this hook on.
    """

    iter: int = 0
    step_finished: bool = False
    epoch: int = -1
    finished_epochs: int = 0
    unfinished_hook: str = ""

    def set_iter(self, iteration: int) -> None:
        """Move to `iteration`, which counts as finished only if it is `finished_iter`."""
        self.iter, self.step_finished = iteration, iteration == self.finished_iter

    @property
    def finished_iter(self) -> int:
        """The last iteration whose update is complete."""
        return self.iter if self.step_finished else self.iter - 1

    @finished_iter.setter
    def finished_iter(self, iteration: int) -> None:
        self.step_finished = iteration != self.iter - 1
        self.iter = iteration if self.step_finished else self.iter

    def state_dict(self) -> dict[str, Any]:
        return {
            "iteration": self.finished_iter,
            "epoch": self.epoch,
            "finished_epochs": self.finished_epochs,
            "pending": self.unfinished_hook,  # its name in format 1
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.iter, self.step_finished = state["iteration"], True
        self.unfinished_hook = state["pending"]
        self.epoch, self.finished_epochs = state["epoch"], state["finished_epochs"]


@dataclass(slots=True)
class StepResult:
    """What `run_step` did.

    Attributes:
        losses: this rank's scalar losses by name, still on the device.
        data_time: the seconds that the step waited for its data.
        applied: whether the weights were updated. With float16, which skips an update after an
            overflow, it is a tensor on the device, and testing it waits for the device.
        weight: the number of terms that the losses are means of, such as tokens. The ranks' logged
            losses are weighted by it; with None they count alike.
        skipped: whether `RECOVERY` left out an update. On a GPU it may be a tensor too.
    """

    losses: Mapping[str, torch.Tensor]
    data_time: float | None = None
    applied: bool | torch.Tensor = True
    weight: torch.Tensor | float | None = None
    skipped: bool | torch.Tensor = False
