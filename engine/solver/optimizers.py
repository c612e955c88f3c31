"""Builds any `torch.optim` optimizer by name, with its fastest implementation."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engine import comm
from engine.parallel.objective import total_of
from engine.parallel.optimizer_state import local_optimizer, parameters_of
from engine.parallel.sparse import sparse_embeddings
from engine.parallel.weighting import weight_of
from engine.utils import InputError, did_you_mean

from .compatibility import is_fused_by_default
from .grouping import Group, GroupRules
from .layers import hidden_matrices
from .lean import LEAN_VERSIONS


def optimizer_class(name: str) -> type[Optimizer]:
    """Return the `torch.optim` class called `name`, ignoring case."""
    classes = {
        found: value
        for found, value in vars(torch.optim).items()
        if isinstance(value, type) and issubclass(value, Optimizer) and value is not Optimizer
    }
    for found, value in classes.items():
        if found.lower() == name.lower():
            return value
    raise InputError(
        f"SOLVER.OPTIMIZER is {name!r}, which torch.optim lacks.{did_you_mean(name, classes)} "
        f"It has {', '.join(sorted(classes))}."
    )


def accepted(kind: type[Optimizer], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `settings` that are not None and that the optimizer takes."""
    parameters = inspect.signature(kind).parameters
    return {k: v for k, v in settings.items() if k in parameters and v is not None}


def can_fuse(model: nn.Module) -> bool:
    """Return whether the default optimizer of `model` uses a fused kernel."""
    trained = (parameter for parameter in model.parameters() if parameter.requires_grad)
    return not sparse_embeddings(model) and is_fused_by_default(trained)


def make_optimizer(
    kind: type[Optimizer],
    groups: list[Group],
    settings: Mapping[str, Any],
    hidden: Collection[torch.Tensor] = frozenset(),
) -> Optimizer:
    """Construct the optimizer. Raises `InputError` if it rejects the settings.

    Args:
        hidden: the matrices that Muon updates.
    """
    try:
        if kind.__name__ == "Muon":
            return _SideBySide(kind, groups, settings, hidden)
        return LEAN_VERSIONS.get(kind, kind)(groups, **settings)
    except (TypeError, ValueError) as error:
        raise InputError(f"{kind.__name__} refuses the settings in SOLVER: {error}") from error


def optimizer_by_rules(
    kind: type[Optimizer], model: nn.Module, rules: GroupRules, settings: Mapping[str, Any]
) -> Optimizer:
    """Construct the optimizer of `model`'s trainable parameters. It keeps `rules` for the rest."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise InputError(f"{type(model).__name__} has no parameter that requires a gradient.")
    if kind is torch.optim.LBFGS:  # it takes one group, whose order its saved state depends on
        groups = rules.groups(trained, as_in_0_1=True)
        return make_optimizer(
            kind, [{"params": [p for g in groups for p in g["params"]]}], settings
        )
    hidden = hidden_matrices(model) if kind.__name__ == "Muon" else set()
    optimizer = make_optimizer(kind, rules.groups(trained), settings, hidden)
    vars(optimizer)["_group_rules"] = rules
    optimizer.register_load_state_dict_pre_hook(_accept_groups_of_0_1)
    return optimizer


class _SideBySide(Optimizer):
    """Muon for the `hidden` matrices and AdamW for the other parameters, as one optimizer.

    A group's `member` is the index of the one that updates it. Checkpoints record the name of this
    class, so renaming it would keep them from resuming.
    """

    def __init__(
        self, muon: Any, groups: list[Group], settings: Mapping[str, Any], hidden: Collection[Any]
    ) -> None:
        rest = {key: settings[key] for key in ("lr", "weight_decay")}
        members = [muon([{"params": []}], **settings), torch.optim.AdamW([{"params": []}], **rest)]
        # In the checkpoints of a model without matrices, AdamW is member 0.
        self._muon = int(not any(p.ndim == 2 for group in groups for p in group["params"]))
        self._members = members[::-1] if self._muon else members
        self._hidden = hidden
        super().__init__(self.split(groups), {})

    def split(self, groups: list[Group], as_in_0_1: bool = False) -> list[Group]:
        """Divide `groups` among the members. Version 0.1 gave Muon every matrix."""

        def member_of(parameter: Any) -> int:
            is_muons = parameter.ndim == 2 if as_in_0_1 else parameter in self._hidden
            return self._muon if is_muons else 1 - self._muon

        return [
            member.defaults | group | {"params": own, "member": index}
            for index, member in enumerate(self._members)
            for group in groups
            if (own := [p for p in group["params"] if member_of(p) == index])
        ]

    def add_param_group(self, param_group: Group) -> None:
        for group in [param_group] if "member" in param_group else self.split([param_group]):
            super().add_param_group(group)

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for index, member in enumerate(self._members):
            member.state = self.state
            member.param_groups = [g for g in self.param_groups if g["member"] == index]
            member.step()
        return loss


def rules_of(optimizer: Optimizer) -> GroupRules | None:
    """Return the rules by which `build_optimizer` grouped the parameters, if it did."""
    return vars(local_optimizer(optimizer)).get("_group_rules")


def complete_groups(optimizer: Optimizer, *groups: Group, as_in_0_1: bool = False) -> list[Group]:
    """Return `groups` as `optimizer` would hold them, with its default settings."""
    if isinstance(local := local_optimizer(optimizer), _SideBySide):
        return local.split(list(groups), as_in_0_1)
    for group in groups:  # in place, as torch does, since the caller may keep the dict
        group.update(optimizer.defaults | local.defaults | group)
    return list(groups)


def default_groups(
    optimizer: Optimizer, parameters: Iterable[Any], as_in_0_1: bool = False
) -> list[Group]:
    """Return the groups that `build_optimizer` would make of `parameters`, if it built this one."""
    groups = rules.groups(parameters, as_in_0_1) if (rules := rules_of(optimizer)) else []
    return complete_groups(optimizer, *groups, as_in_0_1=as_in_0_1)


def regroup(optimizer: Optimizer, groups: list[Group]) -> None:
    """Give `optimizer` these groups. Those that it already has in the same place stay."""
    present = [list(map(id, group["params"])) for group in optimizer.param_groups]
    if present != [list(map(id, group["params"])) for group in groups[: len(present)]]:
        vars(optimizer)["_regrouped"] = True
        optimizer.param_groups.clear()
        local_optimizer(optimizer).param_groups.clear()
    for group in groups[len(optimizer.param_groups) :]:
        type(optimizer).add_param_group(optimizer, group)


def was_regrouped(optimizer: object) -> bool:
    """Return whether a resume has replaced the groups that `optimizer` was built with."""
    return "_regrouped" in getattr(optimizer, "__dict__", ())


def _accept_groups_of_0_1(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Let a loop without a trainer load a state that has the groups of version 0.1."""

    def sizes(groups: list[Group]) -> list[int]:
        return [len(group["params"]) for group in groups]

    if sizes(state["param_groups"]) == sizes(optimizer.param_groups):
        return
    groups = default_groups(optimizer, parameters_of(optimizer), as_in_0_1=True)
    if sizes(state["param_groups"]) == sizes(groups):
        regroup(optimizer, groups)
        # The scheduler takes its base rates from these, and they may have been edited.
        state["param_groups"] = [
            saved | {"initial_lr": group["lr"]} if "initial_lr" in saved else saved
            for saved, group in zip(state["param_groups"], groups, strict=True)
        ]


def step_with_closure(
    optimizer: torch.optim.Optimizer,
    losses: Mapping[str, torch.Tensor],
    recompute: Callable[[], Mapping[str, torch.Tensor]],
) -> None:
    """Step L-BFGS. The gradients of `losses` are already computed; `recompute` gives new ones."""
    ready = [losses]

    def closure() -> float:
        current = ready.pop() if ready else recompute()
        # The line search branches on the loss, so every rank must see the same one.
        weight = weight_of(current)
        own = (
            total_of({k: float(v) for k, v in current.items()}),
            1.0 if weight is None else float(weight),
        )
        everywhere = comm.all_gather(own)
        return sum(loss * w for loss, w in everywhere) / (sum(w for _, w in everywhere) or 1)

    optimizer.step(closure)
