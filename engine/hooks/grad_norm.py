"""The hook that records gradient norms."""

import torch

from engine import comm
from engine.loop.hook_base import HOOK_REGISTRY, HookBase
from engine.parallel import unwrap_model
from engine.parallel.optimizer_state import parameters_of
from engine.parallel.wrappers import plain_name

from .checks import as_number, as_positive_int, require_every_rank


@HOOK_REGISTRY.register()
class GradNorm(HookBase):
    """Records `grad_norm/total` and `grad_norm/<parameter>` every `period` iterations.

    The gradients are those of the whole batch, before clipping. With several objectives, each
    has its own total, `grad_norm/total_<objective>`.

    Args:
        norm_type: the p of the norm. `inf` gives the largest element, and 0 the nonzero count.
        per_parameter: False records only the total.
    """

    def __init__(
        self, norm_type: float | str = 2.0, period: int = 20, per_parameter: bool = True
    ) -> None:
        self._p = as_number(self, "norm_type", norm_type, lambda p: p >= 0, "0 or more, or inf")
        self._period = as_positive_int(self, "period", period)
        self._per_parameter = per_parameter

    def before_train(self) -> None:
        if self.trainer.strategy.sharded:
            require_every_rank(self, "each holds only a part of the gradients")

    def after_backward(self) -> None:
        trainer = self.trainer
        if (trainer.iter + 1) % self._period:
            return
        norms = self._norms()
        each = torch.tensor(list(norms.values()) or [0.0], dtype=torch.float64)
        total = torch.linalg.vector_norm(each, self._p or 1)  # counts are added up
        name = f"total_{trainer.objective.name}" if len(trainer.objectives) > 1 else "total"
        for key, value in ((norms if self._per_parameter else {}) | {name: total}).items():
            trainer.storage.put_scalar(f"grad_norm/{key}", value, smoothing_hint=False)

    def _norms(self) -> dict[str, float]:
        strategy, gradients = self.trainer.strategy, self._gradients()
        on_device = strategy.tensor_norms(list(gradients.values()), self._p)
        converted = [norm.to(on_device[0].device, torch.float32) for norm in on_device]
        values = torch.stack(converted).tolist() if converted else []  # one read for all of them
        own = dict(zip(gradients, values, strict=True))
        if not strategy.sharded:
            return own
        return {name: norm for part in comm.all_gather(own) for name, norm in part.items()}

    def _gradients(self) -> dict[str, torch.Tensor]:
        """Return the gradients of the current objective's parameters, by name."""
        model = unwrap_model(self.trainer.model)
        names = {id(p): plain_name(model, name) for name, p in model.named_parameters()}
        return {
            names.get(id(parameter), f"parameter_{index}"): parameter.grad
            for index, parameter in enumerate(parameters_of(self.trainer.objective.optimizer))
            if parameter.grad is not None
        }
