"""Saves and loads the state of a sharded optimizer in the format of an ordinary one.

Under every strategy an optimizer lists all of the model's parameters in the same order, whether or
not the rank holds them. So the shards join into the state that a single process would have, and a
run can resume under any other strategy.
"""

from typing import Any

import torch
from torch.optim import LBFGS, Optimizer

from engine.utils import InputError

from .shards import as_shard, read_local_part, saved_shape


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimizer that holds this rank's state. ZeRO wraps it in another."""
    return getattr(optimizer, "optim", optimizer)


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return the parameters of all groups, in the order in which a state dict numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def trained_parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return the optimizer's parameters that are not frozen."""
    return [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]


def saved_groups(state: Any) -> list[dict[str, Any]]:
    """Return the groups in a state dict, or none if the optimizer has a layout of its own."""
    return state.get("param_groups", []) if isinstance(state, dict) else []


def unfuse(optimizer: Optimizer) -> None:
    """Make `optimizer` use torch's default implementation in place of its fused kernel."""
    for each in (optimizer, local_optimizer(optimizer)):
        for group in (each.defaults, *each.param_groups):
            group.update({"fused": None} if group.get("fused") else {})
        vars(each).pop("_step_supports_amp_scaling", None)


def refuse_lbfgs(optimizer: Optimizer, strategy: str) -> None:
    """Raise for L-BFGS, which needs all gradients as one vector on each rank."""
    if isinstance(optimizer, LBFGS):
        raise InputError(
            f"L-BFGS needs the whole model on each rank, and {strategy} splits it. Set "
            "PARALLEL.STRATEGY ddp, or use another SOLVER.OPTIMIZER."
        )


def export_state(optimizer: Optimizer) -> dict[str, Any]:
    """Return a state dict with shards for the parameters whose state this rank holds."""
    held = local_optimizer(optimizer).state
    numbers = {parameter: number for number, parameter in enumerate(parameters_of(optimizer))}
    return {
        "state": {
            number: {key: as_shard(value) for key, value in held[parameter].items()}
            for parameter, number in numbers.items()
            if parameter in held and not parameter.is_meta
        },
        "param_groups": [
            group | {"params": [numbers[parameter] for parameter in group["params"]]}
            for group in optimizer.param_groups
        ],
    }


def import_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Load this rank's part of the state dict `saved`."""
    groups, local = saved["param_groups"], local_optimizer(optimizer)
    sizes = [[len(g["params"]) for g in each] for each in (groups, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError("groups of {} parameters then, and of {} now".format(*sizes))
    numbers = {parameter: number for number, parameter in enumerate(parameters_of(optimizer))}
    state = {
        numbers[parameter]: {
            key: read_local_part(
                value, parameter if saved_shape(value) == parameter.shape else None
            )
            for key, value in saved["state"].get(numbers[parameter], {}).items()
        }
        for parameter in parameters_of(local)
        if not parameter.is_meta
    }
    own_groups = [
        group | {"params": [numbers[parameter] for parameter in own["params"]]}
        for group, own in zip(groups, local.param_groups, strict=True)
    ]
    local.load_state_dict(
        {"state": {n: each for n, each in state.items() if each}, "param_groups": own_groups}
    )
    for group, own in zip(optimizer.param_groups, local.param_groups, strict=True):
        settings = own | {"params": group["params"]}
        group.clear()
        group.update(settings)
    optimizer.state = local.state
