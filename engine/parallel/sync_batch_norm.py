"""BatchNorm over the batches of all ranks, on any device. torch's rejects CPU tensors."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode

from engine import comm

from .wrappers import mix_in


class Synchronized(nn.Module):
    """A mix-in for BatchNorm layers. It replaces only their call of `batch_norm`.

    A subclass keeps the rest of its `forward`, such as the activation in timm's.

    Attributes:
        process_group: the ranks that share statistics; None for all.
    """

    process_group: dist.ProcessGroup | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not self.training or comm.get_world_size() == 1:
            return super().forward(*args, **kwargs)
        with _SyncBatchNormMode(self.process_group):
            return super().forward(*args, **kwargs)


def synchronize_batch_norm(model: nn.Module) -> None:
    """Make each BatchNorm layer of `model` compute its training statistics over all ranks."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            mix_in(module, Synchronized)


class _SyncBatchNormMode(TorchFunctionMode):
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self._group = group

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm and kwargs["training"] and not args[0].is_meta:
            return _batch_norm(self._group, *args, **kwargs)
        return func(*args, **(kwargs or {}))


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, group: dist.ProcessGroup | None) -> torch.Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(gradients[0], ctx.group), None


def _batch_norm(
    group: dist.ProcessGroup | None,
    inputs: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    *,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    values = inputs.to(torch.promote_types(inputs.dtype, torch.float32))
    count, mean, variance = _moments(values, group)
    if running_mean is not None and running_var is not None:
        unbiased = variance * count / (count - 1).clamp(min=1)
        running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
        running_var.lerp_(unbiased.detach().to(running_var.dtype), momentum)
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    shape = (-1, *[1] * (inputs.ndim - 2))
    scale, shift = (each.to(values.dtype).view(shape) for each in (scale, shift))
    return torch.addcmul(shift, values, scale).to(inputs.dtype)


def _moments(values: torch.Tensor, group: dist.ProcessGroup | None) -> tuple[torch.Tensor, ...]:
    """Return each channel's count, mean and variance over ranks, whose batch sizes may differ."""
    dimensions = [0, *range(2, values.ndim)]
    if count := values.numel() // values.shape[1]:
        variance, mean = torch.var_mean(values, dimensions, correction=0)
    else:
        variance = mean = values.sum(dimensions)  # zeros that are still part of the graph
    # Doubles keep the variance exact where the mean is far from zero.
    variance, mean = variance.double(), mean.double()
    own = count * torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
    counts, sums, squares = _SumOverRanks.apply(own, group)
    counts = counts.detach().clamp(min=1)
    mean = sums / counts
    return counts, mean, (squares / counts - mean.square()).clamp(min=0)
