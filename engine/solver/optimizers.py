"""Builds any `torch.optim` optimizer by name, with its fastest implementation."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engine import comm
from engine.parallel.objective import total_of
from engine.parallel.weighting import weight_of
from engine.utils import InputError, did_you_mean

from .lean import LEAN_VERSIONS

_NORM_LAYERS = (
    nn.modules.batchnorm._NormBase,  # BatchNorm and InstanceNorm have no public base class
    nn.GroupNorm,
    nn.LayerNorm,
    nn.LocalResponseNorm,
    nn.RMSNorm,
)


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


def parameter_groups(
    model: nn.Module, norm: Mapping[str, float], bias: Mapping[str, float]
) -> list[dict[str, Any]]:
    """Group the trainable parameters by their settings. `bias` takes precedence over `norm`."""
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    seen = set()
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.requires_grad or parameter in seen:
                continue
            seen.add(parameter)
            settings = dict(norm) if isinstance(module, _NORM_LAYERS) else {}
            settings |= bias if name == "bias" else {}
            group = groups.setdefault(tuple(sorted(settings.items())), {"params": [], **settings})
            group["params"].append(parameter)
    if not groups:
        raise InputError(f"{type(model).__name__} has no parameter that requires a gradient.")
    return list(groups.values())


def accepted(kind: type[Optimizer], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `settings` that are not None and that the optimizer takes."""
    parameters = inspect.signature(kind).parameters
    return {k: v for k, v in settings.items() if k in parameters and v is not None}


def can_fuse(model: nn.Module) -> bool:
    """Return whether torch's fused optimizer kernels support all of `model`'s parameters."""
    if any(getattr(module, "sparse", False) is True for module in model.modules()):
        return False
    return all(
        p.is_floating_point() if p.is_cuda else p.is_cpu and p.dtype == torch.float32
        for p in model.parameters()
        if p.requires_grad and not p.is_meta
    )


def make_optimizer(
    kind: type[Optimizer], groups: list[dict[str, Any]], settings: Mapping[str, Any]
) -> Optimizer:
    """Construct the optimizer. Raises `InputError` if it rejects the settings."""
    try:
        if kind.__name__ == "Muon":
            return _muon_with_adamw(kind, groups, settings)
        return LEAN_VERSIONS.get(kind, kind)(groups, **settings)
    except (TypeError, ValueError) as error:
        raise InputError(f"{kind.__name__} refuses the settings in SOLVER: {error}") from error


class _SideBySide(Optimizer):
    """Several optimizers as one. A group's `member` is the index of the one that updates it.

    Checkpoints record the name of this class, so renaming it would keep them from resuming.
    """

    def __init__(self, members: list[Optimizer]) -> None:
        self._members = members
        groups = [g | {"member": i} for i, each in enumerate(members) for g in each.param_groups]
        super().__init__(groups, {})

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        for index, member in enumerate(self._members):
            member.state = self.state
            member.param_groups = [g for g in self.param_groups if g["member"] == index]
            member.step()
        return loss


def _muon_with_adamw(
    muon: type[Optimizer], groups: list[dict[str, Any]], settings: Mapping[str, Any]
) -> Optimizer:
    """Muon supports only matrices, so AdamW updates the other parameters."""
    members = []
    rest = {key: settings[key] for key in ("lr", "weight_decay")}
    for kind, arguments, matrices in ((muon, settings, True), (torch.optim.AdamW, rest, False)):
        own = [
            g | {"params": [p for p in g["params"] if (p.ndim == 2) == matrices]} for g in groups
        ]
        if own := [group for group in own if group["params"]]:
            members.append(kind(own, **arguments))
    return _SideBySide(members)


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
