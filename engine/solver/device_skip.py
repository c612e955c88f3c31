"""Letting a tensor on the device decide whether a fused optimizer updates, as a scaler does."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from engine.parallel.optimizer_state import local_optimizer

from .lean import LEAN_VERSIONS

# A subclass may do more in its `step` than run the kernel.
_KNOWN_KINDS = {*LEAN_VERSIONS, *LEAN_VERSIONS.values()}


def can_skip_on_device(optimizer: Optimizer) -> bool:
    """Return whether `skipping_on_device` leaves `optimizer` exactly as it is.

    It does not while a parameter lacks its state, which a skipped step would create.
    """
    local = local_optimizer(optimizer)
    return type(local) in _KNOWN_KINDS and all(
        group["fused"]
        and (
            group.get("momentum") == 0
            or all(p.grad is None or local.state.get(p) for p in group["params"])
        )
        for group in local.param_groups
    )


@contextmanager
def skipping_on_device(optimizer: Optimizer, skip: torch.Tensor) -> Iterator[None]:
    """Make `optimizer.step()` change nothing in the block if `skip` is true."""
    local = local_optimizer(optimizer)

    def add_flag(*_: object) -> None:
        """A scaler sets its own flag just before this."""
        overflow = vars(local).get("found_inf")
        vars(local)["found_inf"] = skip.float() if overflow is None else overflow.maximum(skip)

    try:
        with local.register_step_pre_hook(add_flag):
            yield
    finally:
        vars(local).pop("found_inf", None)
