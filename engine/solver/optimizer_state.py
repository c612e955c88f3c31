"""Saves and loads optimizers, so that edited settings take effect on a resume."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from engine.parallel import Objective, Strategy
from engine.parallel.optimizer_state import local_optimizer
from engine.utils import InputError

_IMPLEMENTATION = ("fused", "foreach", "capturable")
_ADVICE = "Undo the change or, to keep only the weights, start a new run with MODEL.WEIGHTS."


class OptimizerState:
    """A checkpointable for the optimizers of `objectives`, each under its objective's name.

    A setting such as the momentum is restored from the checkpoint, since a hook may have changed
    it. If this launch was built with another value than the one that saved it, the new value wins.
    """

    def __init__(self, objectives: Sequence[Objective], strategy: Strategy) -> None:
        self._objectives = {objective.name or "optimizer": objective for objective in objectives}
        if len(self._objectives) < len(objectives):
            raise InputError("Several objectives need a different name each.")
        self._strategy = strategy
        self._built_with = {name: _settings(o.optimizer) for name, o in self._objectives.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {
                "kind": _kind(objective.optimizer),
                "built_with": self._built_with[name],
                "state": self._strategy.optimizer_state(objective.optimizer),
            }
            for name, objective in self._objectives.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        then = {name: saved["kind"] for name, saved in state.items()}
        now = {name: _kind(objective.optimizer) for name, objective in self._objectives.items()}
        if then != now:
            raise InputError(f"The checkpoint has {then}, which cannot resume as {now}. {_ADVICE}")
        for name, objective in self._objectives.items():
            try:
                self._strategy.load_optimizer_state(objective.optimizer, state[name]["state"])
            except ValueError as error:
                raise InputError(
                    f"The optimizer's parameter groups are not the checkpoint's ({error}), as "
                    f"happens when other layers are frozen. {_ADVICE}"
                ) from error
            _apply_edits(objective.optimizer, state[name]["built_with"], self._built_with[name])
            _match_layouts(objective.optimizer)


def _kind(optimizer: Optimizer) -> str:
    return type(local_optimizer(optimizer)).__name__


def _settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if not key.startswith("param")}
        for group in optimizer.param_groups
    ]


def _apply_edits(
    optimizer: Optimizer, before: list[dict[str, Any]], after: list[dict[str, Any]]
) -> None:
    for group, then, now in zip(optimizer.param_groups, before, after, strict=False):
        edited = {k: v for k, v in now.items() if k in _IMPLEMENTATION or v != then.get(k)}
        if "lr" in edited and then["lr"]:
            if "initial_lr" in group:  # a scheduler that is built later starts from this
                edited.setdefault("initial_lr", now["lr"])
            edited["lr"] *= group["lr"] / then["lr"]  # keep what the schedule has done so far
        group.update(edited)


def _match_layouts(optimizer: Optimizer) -> None:
    """Give the state its parameter's device and strides, since fused kernels index raw memory."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if type(value) is not torch.Tensor:
                    continue
                if key == "step" and group.get("fused"):
                    state[key] = value.to(parameter.device, torch.float32)
                elif value.shape == parameter.shape and value.stride() != parameter.stride():
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
