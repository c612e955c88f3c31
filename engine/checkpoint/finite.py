"""Refusing to save weights that training has ruined."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from engine.events.step_losses import NonFiniteError
from engine.parallel.wrappers import plain_name


def require_finite(model: nn.Module, weights: Mapping[str, Any], path: str) -> None:
    """Raise if any of `weights`, which are `model`'s or shards of them, is not fit for `path`."""
    parameters = {
        plain_name(model, name) for name, p in model.named_parameters() if p.requires_grad
    }
    for name, value in weights.items():
        if isinstance(value, torch.Tensor) and _is_broken(value, name in parameters):
            raise NonFiniteError(
                f"{name} is no longer finite, so {path} was not written. Earlier checkpoints "
                "are unharmed. Lower the learning rate or clip gradients."
            )


def _is_broken(value: torch.Tensor, is_trained: bool) -> bool:
    """A buffer or a frozen weight may hold infinities, as an attention mask does, but no NaN."""
    if not value.is_floating_point() or not value.numel() or value.is_sparse:
        return False
    extremes = torch.stack(torch.aminmax(value.float() if value.element_size() == 1 else value))
    return not extremes.isfinite().all() if is_trained else bool(extremes.isnan().any())
