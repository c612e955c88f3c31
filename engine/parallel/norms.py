"""The norm of a vector whose parts lie on several ranks."""

import math

import torch
import torch.distributed as dist


def join_norms(own: torch.Tensor, p: float, group: dist.ProcessGroup) -> torch.Tensor:
    """Element by element, the p-norm of a whole whose parts have the norms `own` on each rank."""
    if p == math.inf:
        # Not every backend's maximum keeps a NaN.
        joined = own.nan_to_num(math.inf, math.inf)
        dist.all_reduce(joined, dist.ReduceOp.MAX, group)
        return joined
    power = p or 1  # the 0-norm is a count
    joined = own.double().pow(power)
    dist.all_reduce(joined, group=group)
    return joined.pow(1 / power).to(own.dtype)
