"""Giving a model's tensors their values and their places, a piece at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import nn

from engine.utils import InputError, report_progress


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers that `module` holds itself, rather than through a child."""
    return {
        **dict(module.named_parameters(recurse=False, remove_duplicate=False)),
        **dict(module.named_buffers(recurse=False, remove_duplicate=False)),
    }


def is_on_meta(module: nn.Module) -> bool:
    """Whether anything in `module` has a shape but no values."""
    return any(t.is_meta for each in module.modules() for t in own_tensors(each).values())


class Holders:
    """Which modules hold each of a model's tensors, so that tied ones stay tied when they move."""

    def __init__(self, model: nn.Module) -> None:
        places = defaultdict(list)
        for module in model.modules():
            for name, tensor in own_tensors(module).items():
                places[id(tensor)].append((module, name))
        self._places = {place: tied for tied in places.values() for place in tied}

    def of(self, module: nn.Module, name: str) -> list[tuple[nn.Module, str]]:
        """Every holder of `module`'s tensor `name`, with the name that it has there."""
        return self._places[module, name]

    def replace(self, module: nn.Module, name: str, values: torch.Tensor) -> None:
        """Put `values` in the place of `module`'s tensor `name`, wherever that is held."""
        old = getattr(module, name)
        if isinstance(old, nn.Parameter) and old.is_meta == values.is_meta:
            old.data = values
            return
        if isinstance(old, nn.Parameter):  # `data` cannot cross to meta or back
            values = nn.Parameter(values, old.requires_grad)
        for holder, its_name in self.of(module, name):
            setattr(holder, its_name, values)


def finished_pieces(model: nn.Module, holders: Holders) -> Iterator[nn.Module]:
    """Each module, children first, once its tensors have their starting values.

    What is on `meta` gets host memory, and values from `reset_parameters()`. A caller that moves
    each piece away before it takes the next never holds more than one on the host, unless a
    module's `reset_parameters` needs its children too.
    """
    waiting = {module for module in model.modules() if is_on_meta(module)}
    names = {module: name or type(model).__name__ for name, module in model.named_modules()}
    seen: set[nn.Module] = set()

    def visit(module: nn.Module) -> Iterator[tuple[nn.Module, dict[str, torch.dtype]]]:
        if module in seen:
            return
        seen.add(module)
        reset = _initialiser(module) if module in waiting and is_on_meta(module) else None
        pieces = (piece for child in module.children() for piece in visit(child))
        if reset is None:
            yield from pieces
            yield module, _allocate(module, holders)
        else:
            subtree = [*pieces, (module, _allocate(module, holders))]
            with torch.no_grad():
                reset()
            yield from subtree

    for module, allocated in visit(model):
        for name, dtype in allocated.items():
            _require_values(getattr(module, name), names[module], name)
            holders.replace(module, name, getattr(module, name).detach().to(dtype))
        report_progress()
        yield module


def materialise(model: nn.Module, device: torch.device) -> None:
    """Initialise all of a model that was built on `meta`, and move it to `device`."""
    for _ in finished_pieces(model, Holders(model)):
        pass
    model.to(device)


def from_rank_0(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Rank 0's values of `tensor` on `device`. Those are what a single process starts from."""
    values = tensor.detach().to(device)
    dense = values.contiguous()
    dist.broadcast(dense, src=0)
    return values if dense is values else values.copy_(dense)


def _initialiser(module: nn.Module) -> Callable[[], None] | None:
    # torch's attention layers spell it with an underscore.
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _allocate(module: nn.Module, holders: Holders) -> dict[str, torch.dtype]:
    """Returns the types to go back to: half weights are drawn in float32, as they are off meta."""
    blanks = {name: tensor for name, tensor in own_tensors(module).items() if tensor.is_meta}
    for name, tensor in blanks.items():
        if tensor.is_floating_point():
            wide = torch.promote_types(tensor.dtype, torch.float32)
            holders.replace(
                module, name, torch.full_like(tensor, math.nan, dtype=wide, device="cpu")
            )
        else:
            holders.replace(module, name, zeros := torch.zeros_like(tensor, device="cpu"))
            vars(zeros)["is_blank"] = True  # there is no NaN to mark it with
    return {name: tensor.dtype for name, tensor in blanks.items()}


def _require_values(tensor: torch.Tensor, module: str, name: str) -> None:
    # A subclass may have no values to look at, as when memory is predicted.
    if type(tensor) not in (torch.Tensor, nn.Parameter):
        return
    untouched = "is_blank" in vars(tensor) and tensor._version == 0 and not tensor.any()
    if untouched or tensor.isnan().any():
        raise InputError(
            f"{module}.{name} was built on meta, and nothing gives it values. Fill it in a "
            f"reset_parameters() method of {module}, or of a module around it."
        )
