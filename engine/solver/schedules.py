"""Learning-rate schedules, built on fvcore's parameter schedulers."""

from contextlib import suppress
from typing import Any

from fvcore.common import param_scheduler
from fvcore.common.param_scheduler import ParamScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from engine.utils import InputError

from .scheduler_groups import follow_optimizer, resize_lists, schedule_new_groups

_END = 1 - 1e-12  # fvcore's schedulers are defined on [0, 1)


class WarmupParamScheduler(ParamScheduler):
    """Adds a warm-up to the start of `scheduler`.

    Args:
        warmup_factor: the warm-up starts at this fraction of the scheduler's first value.
        warmup_length: the fraction of training that it lasts.
        warmup_method: `linear` rises to meet the scheduler; `constant` stays low, then jumps.
        rescale_interval: run all of `scheduler` after the warm-up, instead of skipping its start.
    """

    def __init__(
        self,
        scheduler: ParamScheduler,
        warmup_factor: float,
        warmup_length: float,
        warmup_method: str = "linear",
        rescale_interval: bool = False,
    ) -> None:
        if warmup_method not in ("linear", "constant"):
            raise InputError(f"The warm-up method is {warmup_method!r}. Use linear or constant.")
        start = warmup_factor * scheduler(0.0)
        target = scheduler(0.0 if rescale_interval else min(warmup_length, _END))
        end = target if warmup_method == "linear" else start
        self._warmup = param_scheduler.LinearParamScheduler(start, end)
        self._scheduler = scheduler
        self._length = warmup_length
        self._rescale = rescale_interval

    def __call__(self, where: float) -> float:
        if where < self._length:
            return self._warmup(where / self._length)
        if self._rescale:
            where = (where - self._length) / (1 - self._length)
        return self._scheduler(where)


class LRMultiplier(LRScheduler):
    """Multiplies each group's initial rate by `multiplier(iteration / max_iter)`.

    From `max_iter` on, the factor is the end value, `multiplier(1)`. If the multiplier is not
    defined there, it is that of the last iteration.
    """

    def __init__(
        self, optimizer: Optimizer, multiplier: ParamScheduler, max_iter: int, last_iter: int = -1
    ) -> None:
        if not isinstance(multiplier, ParamScheduler):
            raise InputError(f"LRMultiplier needs an fvcore ParamScheduler, not {multiplier!r}.")
        self._multiplier = multiplier
        self._max_iter = max(max_iter, 1)
        super().__init__(optimizer, last_epoch=last_iter)
        self._first_lrs = list(self.base_lrs)

    def get_lr(self) -> list[Any]:
        factor = self._multiplier(min(self.last_epoch, self._max_iter - 1) / self._max_iter)
        if self.last_epoch >= self._max_iter:
            with suppress(Exception):  # each scheduler that ends before 1 raises another error
                factor = float(self._multiplier(1.0))
        return [rate * factor for rate in self.base_lrs]

    def step(self, epoch: int | None = None) -> None:
        if len(self.optimizer.param_groups) != len(self.base_lrs):
            schedule_new_groups(self, self.optimizer.param_groups, len(self.base_lrs))
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self._last_lr = self.get_lr()  # torch's `get_last_lr` returns this
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        return {
            "last_epoch": self.last_epoch,
            "base_lrs": list(self.base_lrs),
            "first_lrs": self._first_lrs,
            "last_lrs": self._last_lr,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the iteration. An edit of the schedule or the trainer's rates takes effect."""
        resize_lists(self, self.optimizer.param_groups)
        follow_optimizer(self, state_dict, self.optimizer.param_groups)
        self.last_epoch = state_dict["last_epoch"]
        if state_dict.get("first_lrs") == self._first_lrs:
            self.base_lrs = list(state_dict["base_lrs"])  # a hook may have changed them
        self._last_lr = self.get_lr()
        if self._last_lr != state_dict.get("last_lrs"):
            self.step(self.last_epoch)
