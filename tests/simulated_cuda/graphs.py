"""`torch.compile`, which runs eagerly here, but reuses memory as CUDA graphs do.

A graph writes its outputs and gradients to fixed addresses. Once a forward pass has had its
backward pass, or needs none, the next one may overwrite them. Here it always does, with NaN.
"""

import functools
import weakref

import torch
from torch.utils._pytree import tree_leaves

from .placement import storage_of, tensors_in


class _GraphMemory:
    def __init__(self):
        self._storages = []
        self._awaits_backward = False

    def run(self, forward, *args, **kwargs):
        if not self._awaits_backward:
            self._overwrite()
        modules = [each for each in args[:1] if isinstance(each, torch.nn.Module)]
        for parameter in (p for module in modules for p in module.parameters() if p.requires_grad):
            if self._take_gradient not in (parameter._backward_hooks or {}).values():
                parameter.register_hook(self._take_gradient)
        result = forward(*args, **kwargs)
        for output in tensors_in(tree_leaves(result)):
            self._storages.append(weakref.ref(storage_of(output)))
            self._awaits_backward |= output.requires_grad
        return result

    def _take_gradient(self, gradient):
        self._storages.append(weakref.ref(storage_of(gradient)))
        self._awaits_backward = False

    def _overwrite(self):
        for reference in self._storages:
            if (storage := reference()) is not None:
                storage.fill_(0xFF)
        self._storages.clear()


def compile_eagerly(function, *, mode=None, **_):
    if mode not in ("reduce-overhead", "max-autotune"):
        return function
    memory = _GraphMemory()
    return functools.wraps(function)(lambda *args, **kwargs: memory.run(function, *args, **kwargs))


def install():
    torch.compile = compile_eagerly
