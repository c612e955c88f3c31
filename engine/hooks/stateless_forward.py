"""Forward passes in training mode without side effects. Many models return losses only then."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from engine.parallel import unwrap_model
from engine.parallel.buffers import snapshot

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
    restore = snapshot(module for module in modules if module not in frozen)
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
