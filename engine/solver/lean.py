"""torch's usual optimizers, without the bookkeeping that nobody is looking at.

Around each `step` and `zero_grad` torch opens a profiler range, looks for hooks and asks the
compiler for graph breaks. For a small model that takes longer than the update. These subclasses
have the same names, state and arithmetic, and go torch's way whenever a hook or profiler is there.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_SGD_SETTINGS = ("weight_decay", "momentum", "lr", "dampening", "nesterov", "maximize")


class _Lean(Optimizer):
    _torch_step: Callable[..., Any]  # the base class's own, without its decorators

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.grad = None

    def step(self, closure: Any = None) -> Any:
        return self._watched_update(closure) if self._is_watched() else self._update(closure)

    step.hooked = True  # type: ignore[attr-defined]  # or torch would wrap it after all

    def _is_watched(self) -> bool:
        return bool(
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd.profiler._is_profiler_enabled
        )

    @Optimizer.profile_hook_step
    def _watched_update(self, closure: Any = None) -> Any:
        return self._update(closure)

    def _update(self, closure: Any) -> Any:
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            return self._torch_step(closure)


class Adam(_Lean, torch.optim.Adam):
    _torch_step = inspect.unwrap(torch.optim.Adam.step)


class AdamW(_Lean, torch.optim.AdamW):
    _torch_step = inspect.unwrap(torch.optim.AdamW.step)


class SGD(_Lean, torch.optim.SGD):
    _torch_step = inspect.unwrap(torch.optim.SGD.step)

    def _update(self, closure: Any) -> Any:
        if len(self.state) < sum([len(group["params"]) for group in self.param_groups]):
            self._start_momentum_at_zero()
        if closure or "found_inf" in vars(self) or not all(map(_is_plain, self.param_groups)):
            return super()._update(closure)
        with torch.no_grad():
            for group in self.param_groups:
                self._run_kernel(group)

    def _run_kernel(self, group: dict[str, Any]) -> None:
        """What torch's step comes down to for a plain group."""
        parameters = [p for p in group["params"] if p.grad is not None]
        if parameters:
            torch._fused_sgd_(
                parameters,
                [p.grad for p in parameters],
                [self.state[p]["momentum_buffer"] for p in parameters],
                is_first_step=False,
                **{name: group[name] for name in _SGD_SETTINGS},
            )

    def _start_momentum_at_zero(self) -> None:
        """Fused SGD fails if only some parameters have had a gradient, or step one is skipped."""
        for group in self.param_groups:
            for parameter in group["params"] if _starts_at_zero(group) else ():
                if "momentum_buffer" not in self.state[parameter]:
                    self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)


def _starts_at_zero(group: dict[str, Any]) -> bool:
    return bool(group["fused"] and group["momentum"] and not group["dampening"])


def _is_plain(group: dict[str, Any]) -> bool:
    """Whether one call of the fused kernel serves the whole group."""
    return _starts_at_zero(group) and len({(p.device, p.dtype) for p in group["params"]}) == 1


LEAN_VERSIONS: dict[type[Optimizer], type[Optimizer]] = {
    torch.optim.Adam: Adam,
    torch.optim.AdamW: AdamW,
    torch.optim.SGD: SGD,
}
