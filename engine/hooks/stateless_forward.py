"""Forward passes in training mode without side effects. Many models return losses only then."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from engine.parallel import unwrap_model

# Matching class names also finds the layers of timm, torchvision and users.
_FROZEN_LAYER = re.compile("BatchNorm|InstanceNorm|Drop(out|Path|Block)|StochasticDepth")
_DROPOUTS = {
    functional.dropout,
    functional.dropout1d,
    functional.dropout2d,
    functional.dropout3d,
    functional.alpha_dropout,
    functional.feature_alpha_dropout,
}


@contextmanager
def stateless_forward(model: nn.Module) -> Iterator[Callable[[], None]]:
    """Freeze normalization statistics and dropout, and undo what forward passes do to `model`.

    Yields a function that restores the model immediately, so that batches are independent.
    """
    modules = list(unwrap_model(model).modules())
    frozen = {module: module.training for module in modules if _is_frozen_layer(module)}
    restore = _snapshot([module for module in modules if module not in frozen])
    try:
        for module in frozen:
            module.training = False
        with _WithoutDropout():
            yield restore
    finally:
        restore()
        for module, training in frozen.items():
            module.training = training


def _is_frozen_layer(module: nn.Module) -> bool:
    """A whole network with a name like `DropoutNet` must stay in training mode."""
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase | nn.RReLU):
        return True
    kinds = [kind.__name__ for kind in type(module).__mro__]
    is_layer = not any(list(child.parameters()) for child in module.children())
    return is_layer and any(map(_FROZEN_LAYER.search, kinds))


def _snapshot(modules: list[nn.Module]) -> Callable[[], None]:
    """Return a function that restores the current buffers and simple attributes of `modules`."""
    attributes = [
        (module, name, value)
        for module in modules
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False))
        if isinstance(value, torch.Tensor | int | float | None)
    ]
    tensors = [value for _, _, value in attributes if isinstance(value, torch.Tensor)]
    contents = [(each, each.clone()) for each in tensors if _is_writable(each)]

    @torch.no_grad()
    def restore() -> None:
        for module, name, value in attributes:
            if getattr(module, name, value) is not value:
                setattr(module, name, value)
        for tensor, content in contents:
            tensor.copy_(content)

    return restore


def _is_writable(tensor: torch.Tensor) -> bool:
    """Return whether `copy_` works: it fails on expanded views and on tensors in the graph."""
    return not tensor.requires_grad and tensor.layout == torch.strided and 0 not in tensor.stride()


class _WithoutDropout(TorchFunctionMode):
    """Turns off the dropout that a model calls as a function rather than as a layer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if func is functional.scaled_dot_product_attention:
            if len(args) > 4:
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)
