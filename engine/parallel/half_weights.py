"""Half-precision weights, which also give half-precision gradients and optimizer state."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn


def keep_weights_in(model: nn.Module, dtype: torch.dtype) -> None:
    """Convert `model` to `dtype`, and have each layer with weights convert its own input.

    The batch is left as it is, so targets such as box coordinates keep their precision.
    """
    # `model.to` would also convert complex weights, and drop their imaginary parts.
    model._apply(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)
    convert_inputs((layer for layer in model.modules() if layer is not model), dtype)


def convert_inputs(layers: Iterable[nn.Module], dtype: torch.dtype) -> None:
    """Have those of `layers` with weights or statistics convert their inputs to `dtype`."""
    for layer in layers:
        if any(True for _ in layer.parameters(recurse=False)) or hasattr(layer, "running_mean"):
            layer.register_forward_pre_hook(functools.partial(_convert_inputs, dtype))


def _convert_inputs(dtype: torch.dtype, layer: nn.Module, inputs: tuple[Any, ...]) -> Any:
    return tuple(
        each.to(dtype) if isinstance(each, torch.Tensor) and each.is_floating_point() else each
        for each in inputs
    )
