"""Mixed precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from engine.events import get_event_storage

from .device_skip import can_skip_on_device, skipping_on_device

_NO_AUTOCAST = nullcontext()


class Precision:
    """Autocast to `dtype`, with a gradient scaler for float16. In float32 it does nothing.

    Args:
        dtype: None picks float16 on CUDA and bfloat16 elsewhere.
        scaler: used in place of the default one.
        log_scale: record the scaler's scale at each step, which waits for the device.
    """

    def __init__(
        self,
        dtype: torch.dtype | None = torch.float32,
        device_type: str = "cpu",
        scaler: GradScaler | None = None,
        log_scale: bool = False,
    ) -> None:
        self._log_scale = log_scale
        self.dtype = dtype or (torch.float16 if device_type == "cuda" else torch.bfloat16)
        self.device_type = device_type
        if scaler is None and self.dtype == torch.float16:
            scaler = GradScaler(device_type)
        self.scaler = scaler

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the context for a forward pass."""
        if self.dtype == torch.float32:
            return _NO_AUTOCAST
        return torch.autocast(self.device_type, self.dtype)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """Return the tensor to call `backward` on."""
        return self.scaler.scale(loss) if self.scaler else loss

    def unscale(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the loss scale."""
        if self.scaler:
            self.scaler.unscale_(optimizer)

    def step(self, optimizer: Optimizer) -> None:
        """Update the weights, unless the scaled gradients overflowed."""
        if self.scaler:
            self.scaler.step(optimizer)
            self.scaler.update()
            if self._log_scale:
                get_event_storage().put_scalar("[metric]grad_scaler", self.scaler.get_scale())
        else:
            optimizer.step()

    def step_and_check(self, optimizer: Optimizer) -> bool | torch.Tensor:
        """Call `step`, and return whether it updated the weights. This reads no device value."""
        if not self.scaler:
            self.step(optimizer)
            return True
        before = self._loss_scale()
        self.step(optimizer)
        return self._loss_scale() >= before  # a scaler lowers its scale when it skips a step

    def step_unless(self, skip: bool | torch.Tensor, optimizer: Optimizer) -> bool | torch.Tensor:
        """Like `step_and_check`, but with `skip` the optimizer and the scale stay as they are.

        A tensor is read only if the optimizer cannot follow it on the device.
        """
        if skip is False:
            return self.step_and_check(optimizer)
        before: Any = self._loss_scale() if self.scaler else None
        if isinstance(skip, torch.Tensor) and can_skip_on_device(optimizer):
            with skipping_on_device(optimizer, skip):
                applied = ~skip & self.step_and_check(optimizer)
            if self.scaler:
                self.scaler.update(torch.where(skip, before, self._loss_scale()))
            return applied
        if not skip:
            return self.step_and_check(optimizer)
        if self.scaler:
            self.scaler.update(before)
        vars(optimizer)["_opt_called"] = True  # or a scheduler would warn that it is stepped first
        return False

    def _loss_scale(self) -> torch.Tensor:
        """`get_scale` would wait for the device."""
        return self.scale(torch.ones((), device=self.device_type))

    def state_dict(self) -> dict[str, Any]:
        return self.scaler.state_dict() if self.scaler else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.scaler and state:
            self.scaler.load_state_dict(state)
