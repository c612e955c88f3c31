"""The losses that a step minimizes."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from engine.huggingface import is_model_output
from engine.utils import InputError

from .calling import LossWeight, ModelLoss, describe

Losses = dict[str, torch.Tensor]
TOTAL = "total_loss"


@dataclass
class Objective:
    """A loss, its optimizer and the modules that it updates.

    Ordinary training has one. A GAN or an actor-critic has several, which run in their order.

    Attributes:
        loss: takes a micro-batch and returns a loss or a dict of losses. See `total_of`.
        name: the key of the optimizer in checkpoints, and of an unnamed loss in the metrics.
        period: the objective runs at every `period`-th iteration.
        loss_weight: returns how many terms the mean loss has on a micro-batch. Micro-batches and
            ranks are weighted by it; without it they count alike.
    """

    loss: Callable[[Any], torch.Tensor | Mapping[str, torch.Tensor]]
    optimizer: torch.optim.Optimizer
    modules: Sequence[nn.Module]
    name: str = ""
    period: int = 1
    loss_weight: LossWeight | None = None

    @classmethod
    def of_model(
        cls,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: Callable[[Any, Any], Any] | None = None,
    ) -> "Objective":
        """Use the model's own loss or, on `(input, target)` batches, `loss_fn` of its output."""
        loss = ModelLoss(model, loss_fn)
        return cls(loss, optimizer, [model], loss_weight=loss.default_weight())

    def losses(self, batch: Any) -> Losses:
        """Return the named scalar losses of one micro-batch."""
        return named_losses(self.loss(batch), self.name)


class LossNames:
    """Keeps apart the losses of objectives that use the same name, as `<loss>/<objective>`."""

    def __init__(self) -> None:
        # Objectives with different periods run on different steps, so this is remembered.
        self._users: dict[str, list[str]] = {}

    def merge(self, by_objective: Mapping[str, Losses]) -> Losses:
        """Return one dict with the losses of all objectives that ran in a step."""
        if len(by_objective) == 1 and "" in by_objective:  # ordinary training
            return by_objective[""]
        for objective, losses in by_objective.items():
            for name in losses:
                if objective not in (users := self._users.setdefault(name, [])):
                    users.append(objective)
        merged = {
            self._logged_name(name, objective): loss
            for objective, losses in by_objective.items()
            for name, loss in losses.items()
        }
        if any(TOTAL in losses for losses in by_objective.values()):
            merged[TOTAL] = functools.reduce(operator.add, map(total_of, by_objective.values()))
        return merged

    def _logged_name(self, name: str, objective: str) -> str:
        is_ambiguous = name == TOTAL or len(self._users[name]) > 1
        return f"{name}/{objective}" if objective and is_ambiguous else name

    def state_dict(self) -> dict[str, list[str]]:
        return copy.deepcopy(self._users)

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self._users = copy.deepcopy(state)


def named_losses(losses: Any, objective: str = "") -> Losses:
    """Convert what a model returned in training to a dict of scalars."""
    if isinstance(losses, torch.Tensor) or not isinstance(losses, Mapping):
        losses = {f"loss_{objective}" if objective else TOTAL: losses}
    elif is_model_output(losses):
        losses = {f"loss_{objective}" if objective else TOTAL: losses.get("loss")}
    named = dict(losses)
    for name, loss in named.items() or [("the loss", named)]:
        if name != TOTAL and isinstance(loss, int | float) and TOTAL in named:
            named[name] = torch.tensor(float(loss))
        elif not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise InputError(
                f"In training the model must return a scalar loss or a dict of them, but "
                f"{name} is {describe(loss)}. If the model returns predictions, pass loss_fn=."
            )
    return named


def total_of(losses: Mapping[str, Any]) -> Any:
    """Return what is minimized: `total_loss` if there is one, or else the sum of all entries."""
    return losses[TOTAL] if TOTAL in losses else functools.reduce(operator.add, losses.values())
