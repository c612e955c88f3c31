"""Initializing and moving a model's tensors, one module at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from engine import comm
from engine.utils import InputError, report_progress
from engine.utils.layouts import is_expanded, is_strided


def direct_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and buffers of `module`, without those of its children."""
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    }


def is_on_meta(module: nn.Module) -> bool:
    """Return whether `module` or a descendant has a tensor on the `meta` device."""
    return any(t.is_meta for each in module.modules() for t in direct_tensors(each).values())


class TensorOwners:
    """Records which modules hold each tensor, so that tied tensors stay tied when replaced."""

    def __init__(self, model: nn.Module) -> None:
        by_tensor = defaultdict(list)
        for module in model.modules():
            for name, tensor in direct_tensors(module).items():
                by_tensor[id(tensor)].append((module, name))
        self._owners = {owner: tied for tied in by_tensor.values() for owner in tied}

    def of(self, module: nn.Module, name: str) -> list[tuple[nn.Module, str]]:
        """Return each module that holds `module`'s tensor `name`, with its name there."""
        return self._owners[module, name]

    def replace(self, module: nn.Module, name: str, values: torch.Tensor) -> None:
        """Replace `module`'s tensor `name` with `values`, in every module that holds it."""
        old = getattr(module, name)
        if isinstance(old, nn.Parameter) and old.is_meta == values.is_meta:
            old.data = values
            return
        if isinstance(old, nn.Parameter):  # `data` cannot be assigned to or from meta
            values = nn.Parameter(values, old.requires_grad)
        for owner, its_name in self.of(module, name):
            setattr(owner, its_name, values)

    def rewrap_parameters(self) -> None:
        """Replace each parameter with a new object that shares its memory."""
        for (module, name), tied in self._owners.items():
            old = getattr(module, name)
            if isinstance(old, nn.Parameter) and tied[0] == (module, name):
                new = nn.Parameter(old.data, old.requires_grad)
                for owner, its_name in tied:
                    setattr(owner, its_name, new)


def initialized_modules(model: nn.Module, owners: TensorOwners) -> Iterator[nn.Module]:
    """Yield each module, children first, once its tensors have their initial values.

    Tensors on `meta` are allocated on the host and filled by `reset_parameters()`. If the caller
    moves each module before it takes the next, the host holds one at a time, unless a module's
    `reset_parameters` also needs its children.
    """
    waiting = {module for module in model.modules() if is_on_meta(module)}
    names = {module: name or type(model).__name__ for name, module in model.named_modules()}
    seen: set[nn.Module] = set()

    def visit(module: nn.Module) -> Iterator[tuple[nn.Module, dict[str, torch.dtype]]]:
        if module in seen:
            return
        seen.add(module)
        reset = _initializer(module) if module in waiting and is_on_meta(module) else None
        descendants = (each for child in module.children() for each in visit(child))
        if reset is None:
            yield from descendants
            yield module, _allocate(module, owners)
        else:
            subtree = [*descendants, (module, _allocate(module, owners))]
            with torch.no_grad():
                reset()
            yield from subtree

    for module, allocated in visit(model):
        for name, dtype in allocated.items():
            _require_values(getattr(module, name), names[module], name)
            owners.replace(module, name, getattr(module, name).detach().to(dtype))
        report_progress()
        yield module


def materialize(model: nn.Module, device: torch.device) -> None:
    """Initialize a model that was built on `meta`, and move it to `device`."""
    for _ in initialized_modules(model, TensorOwners(model)):
        pass
    model.to(device)


def broadcast_from_rank_0(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return rank 0's `tensor` on `device`. Rank 0 has the values that one process would have."""
    values = tensor.detach().to(device)
    if not is_strided(values):
        return comm.broadcast(values).to(device)
    return broadcast_in_place(values.contiguous() if is_expanded(values) else values, 0)


def broadcast_in_place(tensor: torch.Tensor, source: int, group: Any = None) -> torch.Tensor:
    """Like `dist.broadcast`, for any strides and any type."""
    dense = tensor.contiguous()
    if dense.numel():
        dist.broadcast(dense.as_strided([dense.numel()], [1]).view(torch.uint8), source, group)
    return tensor if dense is tensor else tensor.copy_(dense)


def _initializer(module: nn.Module) -> Callable[[], None] | None:
    # torch's attention layers spell it with an underscore.
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _allocate(module: nn.Module, owners: TensorOwners) -> dict[str, torch.dtype]:
    """Allocate `module`'s meta tensors on the host, and return their original dtypes.

    Half weights are drawn in float32, as they are in a model that is not built on meta.
    """
    on_meta = {name: tensor for name, tensor in direct_tensors(module).items() if tensor.is_meta}
    for name, tensor in on_meta.items():
        if tensor.is_floating_point():
            wide = torch.promote_types(tensor.dtype, torch.float32)
            values = torch.full_like(tensor, math.nan, dtype=wide, device="cpu")
        else:
            values = torch.zeros_like(tensor, device="cpu")
            vars(values)["uninitialized"] = True  # integers have no NaN to mark them
        owners.replace(module, name, values)
    return {name: tensor.dtype for name, tensor in on_meta.items()}


def _require_values(tensor: torch.Tensor, module: str, name: str) -> None:
    # A subclass, such as a fake tensor in a memory prediction, may have no values.
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return
    untouched = "uninitialized" in vars(tensor) and tensor._version == 0 and not tensor.any()
    if untouched or tensor.isnan().any():
        raise InputError(
            f"{module}.{name} was built on meta, and nothing gives it values. Fill it in a "
            f"reset_parameters() method of {module}, or of a module around it."
        )
