"""`Tensor.backward` for a scalar loss, with less Python overhead."""

from collections.abc import Sequence

import torch
from torch.overrides import has_torch_function


def run_backward(loss: torch.Tensor, inputs: Sequence[torch.Tensor] = ()) -> None:
    """Accumulate the gradients of `loss` into `inputs`, or without any into all leaves.

    torch's handling of its other arguments takes a tenth of a tiny model's step, so a plain tensor
    goes straight to the autograd engine, for which there is no public way.
    """
    if has_torch_function((loss, *inputs)) or not (loss.requires_grad and loss.is_floating_point()):
        return loss.backward(inputs=inputs or None)
    roots, gradients = (loss,), (torch.ones_like(loss),)
    torch.autograd._engine_run_backward(
        roots, gradients, False, False, tuple(inputs), allow_unreachable=True, accumulate_grad=True
    )
