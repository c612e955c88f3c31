"""The storages behind tensors, models and optimizers."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engine.parallel import unwrap_model
from engine.parallel.wrappers import plain_name
from engine.utils.tensors import tensors_in

StorageOnDevice = tuple[torch.UntypedStorage, torch.device]


def is_wrapper_subclass(kind: type) -> bool:
    """Whether this tensor type keeps its data in other tensors, as `DTensor` does."""
    return hasattr(kind, "__tensor_flatten__")


def storages_of(tensors: Iterable[Any]) -> Iterator[StorageOnDevice]:
    """This process's storages of `tensors`, with their devices. A storage may be repeated."""
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor) or nn.parameter.is_lazy(tensor):
            continue
        if is_wrapper_subclass(type(tensor)):
            names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
            yield from storages_of(getattr(tensor, name) for name in names)
        elif tensor.is_sparse:  # the public `indices()` and `values()` need a coalesced copy
            yield from storages_of([tensor._indices(), tensor._values()])
        elif tensor.layout == torch.strided and (device := tensor.device).type != "meta":
            yield tensor.untyped_storage(), device


def storages_by_category(
    owners: Iterable[nn.Module | Optimizer],
) -> dict[str, list[StorageOnDevice]]:
    """The current storages of `owners`. A storage belongs to the first category that lists it."""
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
    """The optimizer's state and parameters, including those of an inner optimizer (ZeRO)."""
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
