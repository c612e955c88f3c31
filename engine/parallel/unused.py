"""Parameters that get no gradient in a step. One process would leave them as they are."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from engine import comm
from engine.utils import InputError
from engine.utils.errors import first_few

from .shards import local_part
from .wrappers import plain_name


def used_on_any_rank(used: Sequence[bool], needs_answer: bool) -> Sequence[bool]:
    """Combine each rank's flags, one for each parameter. All ranks must call this.

    Without `needs_answer` it returns `used` at once, so an ordinary step does not wait.
    """
    flags = np.array(used, np.uint8)
    group = comm.control_group()
    work = dist.all_reduce(torch.from_numpy(flags), dist.ReduceOp.MAX, group, async_op=True)
    if not needs_answer:
        return used
    work.wait()
    return flags.astype(bool).tolist()


def average_gradient(parameter: torch.Tensor, count: int, group: Any = None) -> dist.Work:
    """Start summing the gradients in `group`, over `count`. One that is missing counts as zeros."""
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    if gradient.is_sparse:  # NCCL sends only dense tensors
        gradient = torch.zeros_like(parameter).add_(gradient)
    parameter.grad = gradient
    return dist.all_reduce(local_part(gradient).div_(count), group=group, async_op=True)


def require_all_averaged(ddp: DistributedDataParallel) -> None:
    """Raise if DDP still waits for a gradient. torch would notice only after the wrong update."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError as error:
        names = [plain_name(ddp, name) for name, p in ddp.named_parameters() if p.requires_grad]
        listed = re.search(r"did not receive grad for rank \d+:([ \d]+)$", str(error), re.M)
        unused = [names[int(index)] for index in listed[1].split()] if listed else ["a parameter"]
        raise InputError(
            f"Rank {comm.get_rank()} got no gradient for {first_few(unused)}, so DDP cannot "
            "average the others. Set PARALLEL.DDP.FIND_UNUSED_PARAMETERS True, or pass "
            "find_unused_parameters=True to create_ddp_model. If they are never used, freeze them."
        ) from None
