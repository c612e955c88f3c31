"""Bringing the result of training back into the objects that `fit` was given."""

from dataclasses import dataclass
from typing import Any

from engine import comm
from engine.parallel import full_state_dict, unwrap_model

from .arguments import FitArguments
from .trainer import FitTrainer


@dataclass
class TrainedState:
    """Rank 0's whole state, by the names of parameters and modules. None is a part to leave alone.

    Attributes:
        groups: the optimizer's, with names as their `params`.
        optimizer_state: it is empty after a sharded run, since it may not fit on one rank.
    """

    weights: dict[str, Any]
    requires_grad: dict[str, bool]
    training: dict[str, bool]
    groups: list[dict[str, Any]] | None = None
    optimizer_state: dict[int, Any] | None = None
    scheduler_state: dict[str, Any] | None = None

    @classmethod
    def of(cls, trainer: FitTrainer) -> "TrainedState | None":
        """Return the state on every rank, or None if the caller's objects already hold it."""
        given, strategy = trainer.given, trainer.strategy
        is_converted = trainer.cfg.MODEL.DTYPE != "float32"
        if comm.get_world_size() == 1 and not (given.is_copy or is_converted):
            return None
        model, optimizer = unwrap_model(trainer.model), trainer.optimizer
        state = cls(
            full_state_dict(trainer.model),
            {name: parameter.requires_grad for name, parameter in model.named_parameters()},
            {name: module.training for name, module in model.named_modules()},
        )
        if given.is_copy or strategy.sharded:
            names = {parameter: name for name, parameter in model.named_parameters()}
            groups = optimizer.param_groups
            state.groups = [g | {"params": [names[p] for p in g["params"]]} for g in groups]
            state.optimizer_state = {} if strategy.sharded else optimizer.state_dict()["state"]
        if given.is_copy and given.scheduler is not None:
            state.scheduler_state = given.scheduler.state_dict()
        return comm.broadcast(state)

    def load_into(self, given: FitArguments) -> None:
        model, optimizer = given.model, given.optimizer
        model.load_state_dict(self.weights)
        parameters = dict(model.named_parameters())
        for name, parameter in parameters.items():
            parameter.requires_grad_(self.requires_grad[name])
        for name, module in model.named_modules():
            module.training = self.training.get(name, module.training)
        if self.groups is not None:
            optimizer.param_groups = [
                group | {"params": [parameters[name] for name in group["params"]]}
                for group in self.groups
            ]
            optimizer.state.clear()
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self.optimizer_state})
        if self.scheduler_state is not None:
            given.scheduler.load_state_dict(self.scheduler_state)
