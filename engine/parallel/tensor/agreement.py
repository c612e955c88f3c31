"""Checks that the ranks of a tensor-parallel group compute the same, outside the split layers."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from engine import comm
from engine.utils import InputError
from engine.utils.errors import first_few
from engine.utils.tensors import digest, tensors_in

from ..shards import local_part
from ..strategy import norm_of

_SAMPLES = 256  # of each gradient
_TOLERANCE = 0.05  # above what non-deterministic kernels cause in half precision


def require_same_batches(batches: Any, group: dist.ProcessGroup) -> None:
    """Raise if the ranks of `group` have different `batches`. All of them must call this."""
    if len(set(comm.all_gather(digest(tensors_in(batches)), group))) > 1:
        raise InputError(
            f"Ranks {first_few(map(str, dist.get_process_group_ranks(group)))} share layers, so "
            "they need the same batches, but got different ones. Split the data by data_rank and "
            "data_size of engine.parallel.strategy_of(model).mesh, and not by the rank. Draw "
            "augmentations from the global generators, or seed them alike."
        )


def require_same_loss(loss: Any, group: dist.ProcessGroup) -> None:
    """Raise if the ranks of `group` have computed different losses for the same samples."""
    losses = comm.all_gather(float(loss), group)
    if all(map(math.isfinite, losses)) and not math.isclose(
        min(losses), max(losses), rel_tol=1e-3, abs_tol=1e-6
    ):
        raise InputError(
            f"The ranks that share layers have the losses {losses} for the same samples. Each "
            'colwise layer needs a rowwise one after it, or the style "colwise_gather_output". A '
            "generator of the model's own needs the same seed on these ranks."
        )


def require_same_gradients(gradients: Mapping[str, Any], group: dist.ProcessGroup) -> None:
    """Raise if the `gradients` of parameters that are not split differ within `group`."""
    first, *others = comm.all_gather({k: _summary(v) for k, v in gradients.items()}, group)
    rounding = 1e-3 * max((each.norm() for each in first.values()), default=0)
    differing = [
        name
        for name, each in first.items()
        if any((own[name] - each).norm() > _TOLERANCE * each.norm() + rounding for own in others)
    ]
    if differing:
        raise InputError(
            f"The ranks that share layers have different gradients for {first_few(differing)}. "
            "Between a colwise and a rowwise layer, each has only some of the features, so a "
            'layer there needs a style too, such as "replicated_with_grad_allreduce" for a norm '
            "of each head."
        )


def _summary(gradient: Any) -> torch.Tensor:
    """Return the norm and a sample of the values, scaled to weigh about as much as the norm."""
    values = local_part(gradient).flatten()
    stride = len(values) // _SAMPLES + 1
    return torch.cat([norm_of(values, 2)[None], values[::stride] * stride**0.5]).cpu()
