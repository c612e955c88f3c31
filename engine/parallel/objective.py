"""The losses that a step minimizes."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from engine.utils import InputError, map_tensors

Losses = dict[str, torch.Tensor]


@dataclass
class Objective:
    """A loss, its optimizer and the modules that it updates.

    Ordinary training has one. A GAN or an actor-critic has several, which run in their order.

    Attributes:
        loss: takes a micro-batch and returns a loss or a dict of losses, which are summed.
        name: the key of the optimizer in checkpoints, and of an unnamed loss in the metrics.
        period: the objective runs at every `period`-th iteration.
    """

    loss: Callable[[Any], torch.Tensor | Mapping[str, torch.Tensor]]
    optimizer: torch.optim.Optimizer
    modules: Sequence[nn.Module]
    name: str = ""
    period: int = 1

    @classmethod
    def of_model(
        cls,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_fn: Callable[[Any, Any], Any] | None = None,
    ) -> "Objective":
        """Use the model's own loss or, on `(input, target)` batches, `loss_fn` of its output."""
        if loss_fn is None and type(model) is nn.DataParallel:  # it returns each GPU's loss
            return cls(lambda batch: map_tensors(torch.mean, model(batch)), optimizer, [model])
        if loss_fn is None:
            return cls(model, optimizer, [model])

        def loss(batch: Any) -> Any:
            if not isinstance(batch, list | tuple) or len(batch) != 2:
                raise InputError(
                    f"With loss_fn, a batch must be an (input, target) pair, not {_kind(batch)}. "
                    "For other batches, let the model's forward(batch) return the loss."
                )
            return loss_fn(model(batch[0]), batch[1])

        return cls(loss, optimizer, [model])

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
        return {
            f"{name}/{objective}" if objective and len(self._users[name]) > 1 else name: loss
            for objective, losses in by_objective.items()
            for name, loss in losses.items()
        }

    def state_dict(self) -> dict[str, list[str]]:
        return copy.deepcopy(self._users)

    def load_state_dict(self, state: dict[str, list[str]]) -> None:
        self._users = copy.deepcopy(state)


def named_losses(losses: Any, objective: str = "") -> Losses:
    """Convert what a model returned in training to a dict of scalars."""
    if not isinstance(losses, Mapping):
        losses = {f"loss_{objective}" if objective else "total_loss": losses}
    for name, loss in losses.items() or [("the loss", losses)]:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            raise InputError(
                f"In training the model must return a scalar loss or a dict of them, but "
                f"{name} is {_kind(loss)}. If the model returns predictions, pass loss_fn=."
            )
    return dict(losses)


def _kind(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"of type {type(value).__name__}"
