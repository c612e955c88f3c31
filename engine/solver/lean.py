"""SGD, Adam and AdamW with less Python overhead than torch's, and the same names, state and bits.

torch wraps each `step` and `zero_grad` in a profiler range, hook dispatch and compiler guards.
These subclasses skip that unless a hook or a profiler is active, which no public API can tell.
Against torch's fused optimizers, a whole training step of a 9k-parameter MLP on one CPU core
takes about 20% less time (0.40 ms against 0.52 ms with SGD). Large models gain little.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_PARAMETERS = operator.itemgetter("params")


class _LeanOptimizer(Optimizer):
    _torch_step: Callable[..., Any]  # the base class's `step`, without its decorators

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self, closure: Any = None) -> Any:
        return self._hooked_update(closure) if self._has_hooks() else self._update(closure)

    step.hooked = True  # type: ignore[attr-defined]  # keeps torch from wrapping it

    def _has_hooks(self) -> bool:
        """Return whether a step hook is registered or a profiler is running."""
        return bool(
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )

    @Optimizer.profile_hook_step
    def _hooked_update(self, closure: Any = None) -> Any:
        return self._update(closure)

    def _update(self, closure: Any) -> Any:
        was_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(self.defaults["differentiable"])  # its context costs 4 calls
        try:
            return self._apply_gradients(closure)
        finally:
            torch._C._set_grad_enabled(was_enabled)

    def _apply_gradients(self, closure: Any) -> Any:
        return self._torch_step(closure)


class Adam(_LeanOptimizer, torch.optim.Adam):
    _torch_step = inspect.unwrap(torch.optim.Adam.step)


class AdamW(_LeanOptimizer, torch.optim.AdamW):
    _torch_step = inspect.unwrap(torch.optim.AdamW.step)


class SGD(_LeanOptimizer, torch.optim.SGD):
    _torch_step = inspect.unwrap(torch.optim.SGD.step)

    def _apply_gradients(self, closure: Any) -> Any:
        if len(self.state) < sum(map(len, map(_PARAMETERS, self.param_groups))):
            self._start_momentum_at_zero()
        if closure or "found_inf" in vars(self) or (calls := self._kernel_calls()) is None:
            return self._torch_step(closure)
        for tensors, group in calls:
            torch._fused_sgd_(
                *tensors,
                weight_decay=group["weight_decay"],
                momentum=group["momentum"],
                lr=group["lr"],
                dampening=group["dampening"],
                nesterov=group["nesterov"],
                maximize=group["maximize"],
                is_first_step=False,
            )

    def _kernel_calls(self) -> list[tuple[Any, dict[str, Any]]] | None:
        """Return the fused kernel's tensors for each group, or None if one call cannot update it.

        `torch.optim.sgd.sgd` would regroup the tensors at each step.
        """
        calls = []
        for group in self.param_groups:
            if not _starts_at_zero(group):
                return None
            parameters, gradients, momenta, kinds = [], [], [], set()
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    parameters.append(parameter)
                    gradients.append(gradient)
                    momenta.append(self.state[parameter]["momentum_buffer"])
                kinds.add((parameter.device, parameter.dtype))
            if len(kinds) != 1:
                return None
            if parameters:
                calls.append(((parameters, gradients, momenta), group))
        return calls

    def _start_momentum_at_zero(self) -> None:
        """Fused SGD fails if only some parameters have had a gradient, or step one is skipped."""
        for group in self.param_groups:
            for parameter in group["params"] if _starts_at_zero(group) else ():
                if parameter.requires_grad and "momentum_buffer" not in self.state[parameter]:
                    self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _starts_at_zero(group: dict[str, Any]) -> bool:
    return bool(group["fused"] and group["momentum"] and not group["dampening"])


LEAN_VERSIONS: dict[type[Optimizer], type[Optimizer]] = {
    torch.optim.Adam: Adam,
    torch.optim.AdamW: AdamW,
    torch.optim.SGD: SGD,
}
