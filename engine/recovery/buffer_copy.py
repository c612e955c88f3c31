"""A copy of a model's buffers, which a step that is skipped or made again goes back to."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from engine.parallel.buffers import can_overwrite, settings_of
from engine.parallel.shards import is_dtensor


class BufferCopy:
    """It is taken in every step, so it needs only a few kernels, however many buffers there are."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._held: list[tuple[nn.Module, dict[str, Any], dict[str, Any]]] = []
        self._layout: list[Any] = []
        self._groups: list[_Group] = []

    def take(self) -> None:
        """Copy the buffers, and their modules' attributes, such as the length of a cache."""
        owners = [module for module in self._modules if module._buffers]
        self._held = [(m, dict(m._buffers.items()), vars(m).copy()) for m in owners]
        buffers = self._buffers()
        if (layout := _layout(buffers)) != self._layout:
            self._layout, self._groups = layout, _groups(buffers)
        for group in self._groups:
            group.take(buffers)

    def restore(self) -> None:
        for module, buffers, attributes in self._held:
            for name, _ in list(module._buffers.items()):
                module._buffers[name] = buffers.get(name)
            vars(module).update({k: attributes[k] for k in settings_of(module) if k in attributes})
        taken = [buffer for _, held, _ in self._held for buffer in held.values()]
        for group in self._groups:
            group.restore(taken)

    def restore_if(self, condition: bool | torch.Tensor) -> None:
        """Like `restore`. A tensor is not read, unless a buffer has changed its shape."""
        if isinstance(condition, torch.Tensor):
            buffers = self._buffers()
            if _layout(buffers) == self._layout:
                for group in self._groups:
                    group.restore_if(buffers, condition)
                return
        if condition:
            self.restore()

    def _buffers(self) -> list[Any]:
        return [buffer for module, _, _ in self._held for _, buffer in module._buffers.items()]


class _Group:
    """The copies of the buffers at `places`, which have one type and device, in one tensor."""

    def __init__(self, buffers: list[Any], places: list[int]) -> None:
        self._places, own = places, [buffers[place] for place in places]
        sizes = [buffer.numel() for buffer in own]
        self._shapes = [buffer.shape for buffer in own]
        self._sizes, self._saved = sizes, own[0].new_empty(sum(sizes))
        self._views = self._split(self._saved)
        self._chosen: tuple[torch.Tensor, list[torch.Tensor]] | None = None

    def _split(self, flat: torch.Tensor) -> list[torch.Tensor]:
        return list(map(torch.Tensor.view, flat.split(self._sizes), self._shapes))

    @torch.no_grad()
    def take(self, buffers: list[Any]) -> None:
        torch._foreach_copy_(self._views, [buffers[place] for place in self._places])

    @torch.no_grad()
    def restore(self, buffers: list[Any]) -> None:
        for place, saved in zip(self._places, self._views, strict=True):
            if buffers[place].shape != saved.shape:
                buffers[place].resize_(saved.shape)
            buffers[place].copy_(saved)

    @torch.no_grad()
    def restore_if(self, buffers: list[Any], condition: torch.Tensor) -> None:
        if self._chosen is None:
            flat = torch.empty_like(self._saved)
            self._chosen = flat, self._split(flat)
        (flat, views), own = self._chosen, [buffers[place] for place in self._places]
        torch._foreach_copy_(views, own)
        torch.where(condition.to(flat.device), self._saved, flat, out=flat)
        torch._foreach_copy_(own, views)


def _layout(buffers: list[Any]) -> list[Any]:
    return [None if b is None or is_lazy(b) else (b.shape, b.dtype) for b in buffers]


def _groups(buffers: list[Any]) -> list[_Group]:
    places = defaultdict(list)
    for place, buffer in enumerate(buffers):
        if buffer is not None and can_overwrite(buffer) and not is_dtensor(buffer):
            places[buffer.device, buffer.dtype].append(place)
    return [_Group(buffers, own) for (device, _), own in places.items() if device.type != "meta"]
