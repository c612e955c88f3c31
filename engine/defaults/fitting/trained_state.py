"""Bringing the result of training back into the objects that `fit` was given."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from engine import comm
from engine.data.dealing import ordering_of
from engine.loop.non_persistent import NonPersistentBuffers, merged
from engine.parallel import Strategy, full_state_dict
from engine.parallel.wrappers import named_parameters, plain_name
from engine.solver.groups import mark_as_trained
from engine.utils.errors import InputError, first_few
from engine.utils.random_state import get_random_state, set_random_state

from .arguments import FitArguments
from .trainer import FitTrainer, groups_by_name


@dataclass
class TrainedState:
    """Rank 0's whole state, by the names of parameters and modules. None is a part to leave alone.

    Attributes:
        buffers: the names of those that training has resized.
        groups: the optimizer's, with names as their `params`.
        optimizer_state: it is empty after a sharded run, since it may not fit on one rank.
        generators: the states of the global ones and of the loader's, so that a later call has
            another order.
    """

    weights: dict[str, Any]
    requires_grad: dict[str, bool]
    training: dict[str, bool]
    buffers: list[str]
    non_persistent: dict[str, Any]
    groups: list[dict[str, Any]] | None = None
    optimizer_state: dict[int, Any] | None = None
    scheduler_state: dict[str, Any] | None = None
    generators: tuple[dict[str, Any], dict[str, Any]] | None = None

    @classmethod
    def of(cls, trainer: FitTrainer) -> "TrainedState | None":
        """Return the state on every rank, or None if the caller's objects already hold it."""
        given, strategy = trainer.given, trainer.strategy
        is_converted = trainer.cfg.MODEL.DTYPE != "float32"
        if comm.get_world_size() == 1 and not (given.is_copy or is_converted):
            return None
        model, optimizer = trainer.model, trainer.optimizer
        weights, parameters = full_state_dict(model), named_parameters(model)
        state = cls(
            weights,
            {name: parameter.requires_grad for name, parameter in parameters.items()},
            {name: module.training for name, module in _named_modules(model)},
            trainer.checkpointer.resized_buffers(),
            merged(comm.all_gather(trainer._step_context.non_persistent.state_dict())),
        )
        if given.is_copy or strategy.sharded:
            state.groups = groups_by_name(optimizer, model)
            state.optimizer_state = {} if strategy.sharded else optimizer.state_dict()["state"]
        if given.is_copy:
            state.generators = get_random_state(), ordering_of(given.train).generators()
            state.scheduler_state = given.scheduler and given.scheduler.state_dict()
        return comm.broadcast(state)

    def load_into(self, given: FitArguments) -> None:
        model, optimizer = given.model, given.optimizer
        Strategy().replace_buffers(model, {name: self.weights.get(name) for name in self.buffers})
        if unknown := self.weights.keys() - Strategy().model_shapes(model).keys():
            raise InputError(
                f"A hook added {first_few(sorted(unknown))} to the ranks' copies of the model. Add "
                "the same to yours, and load the run's model_final.pth."
            )
        Strategy().load_model_state(model, self.weights)
        NonPersistentBuffers(model).load_state_dict(self.non_persistent)
        parameters = named_parameters(model)
        for name, parameter in parameters.items():
            parameter.requires_grad_(self.requires_grad[name])
        for name, module in _named_modules(model):
            module.training = self.training.get(name, module.training)
        if self.groups is not None:
            optimizer.param_groups = [
                group | {"params": [parameters[name] for name in group["params"]]}
                for group in self.groups
            ]
            optimizer.state.clear()
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self.optimizer_state})
            mark_as_trained(optimizer)
        if self.scheduler_state is not None:
            given.scheduler.load_state_dict(self.scheduler_state)
        if self.generators:
            set_random_state(self.generators[0])
            ordering_of(given.train).set_generators(self.generators[1])


def _named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(plain_name(model, name), module) for name, module in model.named_modules()]
