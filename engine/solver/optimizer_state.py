"""Saves and loads optimizers, so that edited settings take effect on a resume."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from engine.parallel import Objective, Strategy, unwrap_model
from engine.parallel.optimizer_state import local_optimizer, parameters_of
from engine.parallel.wrappers import named_parameters
from engine.utils import InputError

from .groups import ADVICE, GroupHistory, other_groups


class OptimizerState:
    """A checkpointable for the optimizers of `objectives`, each under its objective's name.

    The parameter groups are restored from the checkpoint. So is a setting such as the momentum,
    since a hook may have changed it. If this launch was built with another value than the one that
    saved it, the new value wins, unless a checkpointer has loaded the optimizer under its own name.
    """

    def __init__(
        self, objectives: Sequence[Objective], strategy: Strategy, model: nn.Module
    ) -> None:
        self._objectives = {objective.name or "optimizer": objective for objective in objectives}
        if len(self._objectives) < len(objectives):
            raise InputError("Several objectives need a different name each.")
        self._strategy, self._model = strategy, unwrap_model(model)
        self._is_training = False
        self._histories: WeakKeyDictionary[Optimizer, GroupHistory] = WeakKeyDictionary()
        for objective in objectives:
            self._history(objective.optimizer)

    def _history(self, optimizer: Optimizer) -> GroupHistory:
        if optimizer not in self._histories:  # a script may replace `trainer.optimizer`
            self._histories[optimizer] = GroupHistory(optimizer)
        return self._histories[optimizer]

    @contextmanager
    def training(self) -> Iterator[None]:
        """Enter this for all of `train`, by which time the schedulers are built."""
        for objective in self._objectives.values():
            self._history(objective.optimizer).start()
        self._is_training = True
        try:
            yield
        finally:
            self._is_training = False
            for history in list(self._histories.values()):
                history.stop()

    def add_unfrozen(self, parameters: Iterable[nn.Parameter]) -> set[nn.Parameter]:
        """Give the default optimizers their unfrozen parameters. Return those that none trains."""
        optimizers = [objective.optimizer for objective in self._objectives.values()]
        trainable = {parameter for parameter in parameters if parameter.requires_grad}

        def untrained() -> set[nn.Parameter]:
            return trainable - {p for each in optimizers for p in parameters_of(each)}

        missing = untrained()
        for optimizer in optimizers:
            self._history(optimizer).add_unfrozen(missing)
        return untrained()

    def state_dict(self) -> dict[str, Any]:
        named = named_parameters(self._model)
        return {
            name: {
                "kind": _kind(objective.optimizer),
                **self._history(objective.optimizer).state_dict(named),
                "state": self._strategy.optimizer_state(objective.optimizer),
            }
            for name, objective in self._objectives.items()
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        then = {name: saved["kind"] for name, saved in state.items()}
        now = {name: _kind(objective.optimizer) for name, objective in self._objectives.items()}
        if then != now:
            raise InputError(f"The checkpoint has {then}, which cannot resume as {now}. {ADVICE}")
        named = named_parameters(self._model)
        for name, objective in self._objectives.items():
            optimizer, history = objective.optimizer, self._history(objective.optimizer)
            is_loaded = history.has_loaded(state[name]["state"])
            history.restore_groups(state[name], named, drops_later=self._is_training)
            self._load(optimizer, state[name]["state"])
            if is_loaded:
                history.ignore_edits(state[name])
            else:
                history.apply_edits(state[name], named)
            _match_layouts(optimizer)

    def load_plain(self, state: dict[str, Any]) -> None:
        """Load the first optimizer from its own state dict, which tells nothing of edits."""
        optimizer = next(iter(self._objectives.values())).optimizer
        self._history(optimizer).start()
        self._load(optimizer, state)
        _match_layouts(optimizer)

    def _load(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        try:
            self._strategy.load_optimizer_state(optimizer, state)
        except ValueError as error:
            raise other_groups(error) from error


def _kind(optimizer: Optimizer) -> str:
    return type(local_optimizer(optimizer)).__name__


def _match_layouts(optimizer: Optimizer) -> None:
    """Give the state its parameter's device and strides, since fused kernels index raw memory."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if type(value) is not torch.Tensor or value.layout != torch.strided:
                    continue
                if key == "step" and group.get("fused"):
                    state[key] = value.to(parameter.device, torch.float32)
                elif value.shape == parameter.shape and value.stride() != parameter.stride():
                    state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
