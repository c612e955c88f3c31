"""Weighting micro-batches and ranks, so that their mean losses add up to the whole batch's."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from engine import comm
from engine.utils import InputError

from .calling import describe
from .objective import Losses


class WeightedLosses(Losses):
    """A rank's mean losses, with the number of terms that they are the mean of."""

    def __init__(self, losses: Losses, weight: torch.Tensor) -> None:
        super().__init__(losses)
        self.weight = weight


def weight_of(losses: object) -> torch.Tensor | None:
    """Return the weight of `losses`, or None if all ranks count alike."""
    return losses.weight if isinstance(losses, WeightedLosses) else None


class Weighting:
    """The weights of one rank's batches in a step. All ranks must construct it together.

    Nothing here reads a tensor, so the host does not wait for the device.

    Args:
        averaged_over: the number of ranks over which the gradients are then averaged. By default
            it is all of them.

    Attributes:
        factors: what to multiply each batch's loss by.
    """

    def __init__(
        self, weights: Sequence[Any], device: torch.device, averaged_over: int = 0
    ) -> None:
        self._weights = torch.stack([_as_weight(weight, device) for weight in weights])
        self._own = self._weights.sum()
        total, ranks = self._own.clone(), comm.get_world_size()
        if ranks > 1:
            dist.all_reduce(total)
        self.factors = _fractions(self._weights * (averaged_over or ranks), total)

    def mean(self, by_batch: Sequence[Losses]) -> WeightedLosses:
        """Return the weighted means of the batches' detached losses."""
        means: Losses = {}
        for losses, fraction in zip(by_batch, _fractions(self._weights, self._own), strict=True):
            for name, loss in losses.items():
                term = weighted(loss, fraction)
                means[name] = means[name] + term if name in means else term
        return WeightedLosses(means, self._own)


def weighted_mean(values: Sequence[torch.Tensor], weights: Sequence[Any]) -> torch.Tensor:
    """Return the weighted mean of scalars on one device."""
    stacked = torch.stack([_as_weight(weight, values[0].device) for weight in weights])
    return torch.stack(list(map(weighted, values, _fractions(stacked, stacked.sum())))).sum()


def weighted(loss: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
    """Return `loss * factor`. A mean of no terms is NaN, and counts as 0 at a factor of 0."""
    if loss.is_cpu and not factor.is_cpu and not loss.requires_grad:  # a copy would wait
        loss = torch.full_like(factor, loss.item())
    factor = factor.to(loss.device, torch.promote_types(loss.dtype, torch.float32))
    return torch.where(factor == 0, 0, loss * factor)


def _as_weight(weight: Any, device: torch.device) -> torch.Tensor:
    """Convert what `loss_weight` returned to a scalar on `device`."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    is_scalar = isinstance(weight, torch.Tensor) and weight.numel() == 1
    if is_scalar and (not weight.is_cpu or device.type == "cpu"):  # a copy from the host would wait
        return weight.detach().reshape(()).to(device, dtype)
    try:
        return torch.full((), float(weight), dtype=dtype, device=device)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"loss_weight must return one number, such as a count of tokens, but its result is "
            f"{describe(weight)}."
        ) from None


def equal_mean(by_batch: Sequence[Losses]) -> Losses:
    """Return the means of the detached losses of batches that count alike."""
    if len(by_batch) == 1:
        return by_batch[0]
    means: Losses = {}
    for losses in by_batch:
        for name, loss in losses.items():
            means[name] = means.get(name, 0) + loss / len(by_batch)
    return means


def _fractions(parts: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    return torch.where(whole == 0, 0, parts / whole)
