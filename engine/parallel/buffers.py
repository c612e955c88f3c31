"""Preserving, replacing and sharing buffers, whose shapes may change and may differ by rank."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy

from engine import comm
from engine.utils.layouts import is_expanded, is_strided

from .materialize import broadcast_in_place


def buffers_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the buffers that have values on this rank, by name."""
    return {name: b for name, b in model.named_buffers() if not b.is_meta and not is_lazy(b)}


def owner_of(model: nn.Module, name: str) -> tuple[nn.Module, str]:
    """Return the module that holds the tensor with the dotted `name`, and its attribute there."""
    path, _, attribute = name.rpartition(".")
    return model.get_submodule(path), attribute


def non_persistent_names(model: nn.Module) -> set[str]:
    """Return the names of the buffers that are not part of the state dict."""
    return {
        f"{path}.{attribute}" if path else attribute
        for path, module in model.named_modules(remove_duplicate=False)
        for attribute in module._non_persistent_buffers_set
    }


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Return the attributes that are plain values. One may be the size of a cached buffer."""
    return {k: v for k, v in vars(module).items() if _is_plain(v) and k != "training"}


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype, torch.device)


def can_overwrite(tensor: torch.Tensor) -> bool:
    """Return whether `copy_` works: it fails on expanded views and on tensors in the graph."""
    if is_lazy(tensor) or tensor.requires_grad or not is_strided(tensor):
        return False
    return not is_expanded(tensor) and not tensor.is_inference()


def set_buffer(model: nn.Module, name: str, value: torch.Tensor) -> None:
    """Give the buffer `name` the values, shape and type of `value`, in place if possible."""
    module, attribute = owner_of(model, name)
    old = getattr(module, attribute, None)
    if old is None:
        module.register_buffer(attribute, value.clone(), name not in non_persistent_names(model))
    elif can_overwrite(old) and (old.shape, old.dtype) == (value.shape, value.dtype):
        old.copy_(value)
    else:
        setattr(module, attribute, value.to(old.device, copy=True))


def snapshot(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Return a function that restores the current buffers and simple attributes of `modules`."""
    modules = list(modules)
    tables = [(module._buffers, dict(module._buffers.items())) for module in modules]
    attributes = [
        (vars(module), name, value)
        for module in modules
        for name, value in vars(module).items()
        if (isinstance(value, torch.Tensor) or _is_plain(value)) and name != "training"
    ]
    values = [b for _, held in tables for b in held.values()] + [v for _, _, v in attributes]
    contents = [(v, v.clone()) for v in values if isinstance(v, torch.Tensor) and can_overwrite(v)]

    def restore() -> None:
        for table, held in tables:
            for name, _ in list(table.items()):  # TorchScript's table has few of a dict's methods
                if name in held:
                    table[name] = held[name]
                else:
                    del table[name]
        for own, name, value in attributes:
            own[name] = value
        for tensor, content in contents:
            if tensor.shape != content.shape:
                tensor.resize_(content.shape)
            tensor.detach().copy_(content)

    return restore


@contextmanager
def preserved_buffers(model: nn.Module) -> Iterator[None]:
    """Undo what the block does to the buffers, and to their modules' counters and cached sizes."""
    restore = snapshot(module for module in model.modules() if module._buffers)
    try:
        yield
    finally:
        restore()


def same_layouts(buffers: dict[str, torch.Tensor], group: Any = None) -> list[str]:
    """Return the names of the `buffers` that a broadcast within `group` can overwrite."""
    own = {name: (b.shape, b.dtype) for name, b in buffers.items() if can_overwrite(b.detach())}
    by_rank = _of_group(own, group)
    return [name for name in own if all(other.get(name) == own[name] for other in by_rank)]


@contextmanager
def shared_buffers(
    model: nn.Module, source: int = 0, group: dist.ProcessGroup | None = None
) -> Iterator[None]:
    """Give the ranks of `group` the buffers of rank `source` for the block. All ranks call this.

    Each rank has its own BatchNorm statistics, but a checkpoint holds only the first rank's. A
    non-persistent buffer that differs in shape, such as a cached table, stays each rank's own.
    """
    with ExitStack() as stack:
        buffers = buffers_of(model)
        alike = {name: buffers[name] for name in same_layouts(buffers, group)}
        for buffer in alike.values():
            stack.callback(_restore, buffer, buffer.clone())
            if comm.get_world_size() > 1:
                broadcast_in_place(buffer.detach(), source, group)
        skipped = alike.keys() | non_persistent_names(model)
        others = [name for name in buffers if name not in skipped]
        sent = {name: buffers[name].detach() for name in others if comm.get_rank() == source}
        for name, value in _of_group(sent, group)[0].items():
            module, attribute = owner_of(model, name)
            stack.callback(module.register_buffer, attribute, own := buffers.get(name))
            module.register_buffer(attribute, value if own is None else value.to(own.device))
        yield


def _of_group(own: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Gather over all ranks, whose group takes objects without a GPU, and keep those of `group`."""
    everywhere = comm.all_gather(own)
    return [everywhere[r] for r in dist.get_process_group_ranks(group)] if group else everywhere


def _restore(buffer: torch.Tensor, values: torch.Tensor) -> None:
    if buffer.shape == values.shape:  # otherwise its module has resized it, and has filled it anew
        buffer.detach().copy_(values)
