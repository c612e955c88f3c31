"""The storages behind tensors, models and optimizers."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engine.parallel import unwrap_model
from engine.parallel.wrappers import plain_name
from engine.utils.tensors import tensors_in

Located = tuple[torch.UntypedStorage, torch.device]


def wraps_tensors(kind: type) -> bool:
    """Whether tensors of this type, as `DTensor`, keep their data in other tensors."""
    return hasattr(kind, "__tensor_flatten__")


def storages_of(tensors: Iterable[Any]) -> Iterator[Located]:
    """The memory behind `tensors` in this process, and where it lies. It may come up twice."""
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
            continue
        if wraps_tensors(type(tensor)):
            names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
            yield from storages_of(getattr(tensor, name) for name in names)
        elif tensor.is_sparse:
            yield from storages_of([tensor._indices(), tensor._values()])
        elif tensor.layout == torch.strided and (device := tensor.device).type != "meta":
            yield tensor.untyped_storage(), device


def holdings(owners: Iterable[nn.Module | Optimizer]) -> dict[str, list[Located]]:
    """What models and optimizers hold now. A storage belongs to the first category that has it."""
    parameters: list[torch.Tensor] = []
    buffers: list[torch.Tensor] = []
    state: list[torch.Tensor] = []
    for owner in owners:
        if isinstance(owner, nn.Module):
            parameters += owner.parameters()
            buffers += owner.buffers()
        else:
            state += _optimizer_tensors(owner)
    gradients = [tensor.grad for tensor in parameters + state if tensor.is_leaf]
    return {
        "parameters": list(storages_of(parameters)),
        "buffers": list(storages_of(buffers)),
        "optimizer": list(storages_of(state)),
        "gradients": list(storages_of(gradients)),
    }


def _optimizer_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    """Its state, any copies of the weights, and those of an optimizer inside it, as under ZeRO."""
    tensors = tensors_in([list(optimizer.state.values()), optimizer.param_groups])
    for inner in vars(optimizer).values():
        if isinstance(inner, Optimizer):
            tensors += _optimizer_tensors(inner)
    return tensors


def module_names(model: nn.Module) -> dict[int, str]:
    """A name for each submodule, by its `id`: its path without wrappers, and its class."""
    names = {}
    for path, module in model.named_modules():
        kind = type(unwrap_model(module)).__name__.removeprefix("FSDP").lstrip("_")
        names[id(module)] = f"{plain_name(model, path)} ({kind})".strip()
    return names
