"""Gradient clipping."""

import inspect
import logging
import traceback
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engine.parallel import Strategy, strategy_of
from engine.parallel.optimizer_state import local_optimizer, parameters_of
from engine.parallel.shards import local_part
from engine.utils import InputError

from .compatibility import name_of

logger = logging.getLogger(__name__)

# The code of the wrapper that runs the hooks, which torch puts around each class's `step`.
_HOOK_RUNNER = Optimizer.profile_hook_step(Optimizer.step).__code__


@dataclass(frozen=True)
class GradientClipper:
    """Clips gradients to `limit`.

    Attributes:
        kind: `value` for each element, `norm` for each tensor, `full_model` for all as one.
    """

    kind: str
    limit: float
    norm_type: float = 2.0

    def __post_init__(self) -> None:
        if self.kind not in ("value", "norm", "full_model"):
            raise InputError(
                f"Gradients are clipped by value, norm or full_model, not {self.kind}."
            )

    def attach(self, optimizer: Optimizer, model: nn.Module | None = None) -> None:
        """Clip at the start of each `optimizer.step()`, whoever calls it.

        Pass the `model` if it is distributed by any strategy other than DDP.
        """
        strategy = strategy_of(model)
        if self.kind == "value":
            _refuse_complex(optimizer, model)
        optimizer.register_step_pre_hook(lambda stepping, *_: self._clip(stepping, strategy))

    @torch.no_grad()
    def _clip(self, optimizer: Optimizer, strategy: Strategy) -> None:
        if _is_inner_step(optimizer):
            return
        strategy.finish_gradients()
        trained: list[Any] = [p for p in parameters_of(optimizer) if p.grad is not None]
        gradients = [self._sparse_copy(p) if p.grad.is_sparse else p.grad for p in trained]
        own = list(map(local_part, gradients)) if strategy.sharded else gradients
        _finish_unscaling(optimizer, own)
        if self.kind == "value":
            for gradient in own:
                (gradient.values() if gradient.is_sparse else gradient).clamp_(
                    -self.limit, self.limit
                )
        elif self.kind == "norm":
            norms = strategy.tensor_norms(gradients, self.norm_type)
            for gradient, norm in zip(own, norms, strict=True):
                gradient.mul_(self._clip_factor(norm))
        else:
            factor = self._clip_factor(strategy.total_norm(gradients, self.norm_type))
            # The public `clip_grads_with_norm_` takes parameters, but these may be local shards.
            for device in {gradient.device for gradient in own}:
                torch._foreach_mul_([g for g in own if g.device == device], factor.to(device))

    def _sparse_copy(self, parameter: Any) -> torch.Tensor:
        """Two embeddings may share their gradients' values. A row may be listed several times."""
        gradient = parameter.grad.clone()
        parameter.grad = gradient.coalesce() if self.kind == "value" else gradient
        return parameter.grad

    def _clip_factor(self, norm: torch.Tensor) -> torch.Tensor:
        return (self.limit / (norm + 1e-6)).clamp(max=1.0)


def clips_itself(optimizer: Optimizer, model: nn.Module) -> bool:
    """Return the optimizer's `clips_gradients`, or else guess it from the names in its `step`."""
    if (declared := getattr(local_optimizer(optimizer), "clips_gradients", None)) is not None:
        return declared
    if strategy_of(model).sharded:  # its `step` cannot measure the other ranks' gradients
        return False
    kinds = [k for k in type(optimizer).__mro__ if "step" in vars(k) and k is not Optimizer]
    # Unwrapped, because torch also gives a wrapper to a class that only inherits its `step`.
    steps = {inspect.unwrap(vars(kind)["step"]): kind for kind in kinds}
    for step, kind in list(steps.items())[:-1]:  # the last one makes the update
        names = kind.__name__, *step.__code__.co_names, *step.__code__.co_freevars
        if any("clip" in name.lower() for name in names):
            logger.info(
                "%s appears to clip in its own step, so SOLVER.CLIP_GRADIENTS is not applied "
                "again. If it does not clip the gradients, set its clips_gradients to False.",
                kind.__name__,
            )
            return True
    return False


def _is_inner_step(optimizer: Optimizer) -> bool:
    """Return whether the hooks run a second time, for a subclass's call of `super().step()`.

    This reads the stack, because a flag would stay set after a step that raised.
    """
    stack = traceback.walk_stack(inspect.currentframe())
    frames = [frame for frame, _ in stack if frame.f_code is _HOOK_RUNNER]
    return len(frames) > 1 and sum(frame.f_locals["self"] is optimizer for frame in frames) > 1


def _refuse_complex(optimizer: Optimizer, model: nn.Module | None) -> None:
    for parameter in parameters_of(optimizer):
        if parameter.is_complex() and parameter.requires_grad:
            raise InputError(
                f"{name_of(parameter, model)} is complex, so its gradient cannot be clipped by "
                "value. Set SOLVER.CLIP_GRADIENTS.CLIP_TYPE to norm or full_model."
            )


def _finish_unscaling(optimizer: Optimizer, gradients: list[torch.Tensor]) -> None:
    """Unscale now. Under `GradScaler`, a fused optimizer would do so only after clipping."""
    scale = vars(optimizer).get("grad_scale")
    if scale is not None:
        for gradient in gradients:
            gradient.div_(scale.to(gradient.device))
        vars(optimizer)["grad_scale"] = None
