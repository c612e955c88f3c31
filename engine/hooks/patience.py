"""Hooks that act when a metric stops improving."""

import logging
import math
import re
from typing import Any

from engine import comm
from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.loop.period import Period
from engine.solver import LRMultiplier
from engine.utils import InputError
from engine.utils.registry import is_built_in

from .callback import CallbackHook
from .checks import as_number, as_positive_int, require_every_rank, require_metric
from .evaluation import EvalHook
from .scheduler import LRScheduler

logger = logging.getLogger(__name__)

_LOWER_IS_BETTER = re.compile("loss|error|perplexity", re.IGNORECASE)


class MetricMonitor(HookBase):
    """Counts the values of `metric` since its best one. A tie or NaN is not an improvement.

    Attributes:
        best: the best value so far.
        waited: the number of values since the best one.
        seen_at: the iteration of the latest value.
    """

    priority = Priority.SELECTION
    same_on_all_ranks = True

    def __init__(self, metric: str, patience: int, mode: str | None, min_delta: float) -> None:
        self.metric = str(metric)
        self.patience = as_positive_int(self, "patience", patience)
        self.mode = mode or ("min" if _LOWER_IS_BETTER.search(self.metric) else "max")
        if self.mode not in ("min", "max"):
            raise InputError(f"{type(self).__name__}'s mode is {mode!r}. Use max or min.")
        self._min_delta = as_number(self, "min_delta", min_delta, lambda d: d >= 0, "0 or more")
        self.best: float | None = None
        self.waited = 0
        self.seen_at = -1
        self._pending_evaluations: list[EvalHook] = []

    def before_train(self) -> None:
        hooks = self.trainer.hooks
        # A user's hook may record the metric at any time, so its name is then checked at the end.
        predictable = all(is_built_in(h) and not isinstance(h, CallbackHook) for h in hooks)
        periodic = [h for h in hooks if isinstance(h, EvalHook) and h.period.count]
        self._pending_evaluations = periodic if predictable else []

    def after_step(self) -> None:
        # The last step's evaluation comes only in after_train.
        if self._pending_evaluations and not self.trainer.is_last_step:
            hooks = self._pending_evaluations
            self._pending_evaluations = [h for h in hooks if not h.period.is_due(self.trainer)]
            if not self._pending_evaluations:
                self._require_metric()
        latest = self.look()
        if latest is not None and latest[1] > self.seen_at:
            value, self.seen_at = latest
            improved = self._improves(value)
            self.best, self.waited = (value, 0) if improved else (self.best, self.waited + 1)
        if self.waited >= self.patience:
            self.run_out()

    def after_train(self) -> None:
        trainer, self._pending_evaluations = self.trainer, []
        if trainer.error is None and trainer.finished_iter + 1 >= trainer.max_iter > 0:
            self._require_metric()
            if self.seen_at < 0:
                logger.warning(
                    "%s saw no value of %s before the end. Evaluate during training, as with "
                    "TEST.EVAL_PERIOD.",
                    type(self).__name__,
                    self.metric,
                )

    def look(self) -> tuple[float, int] | None:
        """Return the metric's latest value and its iteration, or None if it is not due."""
        raise NotImplementedError

    def run_out(self) -> None:
        """Act after `patience` consecutive values without an improvement."""
        raise NotImplementedError

    def describe(self) -> str:
        """Return a message that says for how long the metric has not improved."""
        moved = "fallen" if self.mode == "min" else "risen"
        best = "" if self.best is None else f"; its best is {self.best:.5g}"
        return f"{self.metric} has not {moved} in {self.waited} evaluations{best}"

    def _improves(self, value: float) -> bool:
        if not math.isfinite(value) or self.best is None:
            return math.isfinite(value)
        return (value - self.best if self.mode == "max" else self.best - value) > self._min_delta

    def _require_metric(self) -> None:
        if comm.is_main_process():
            require_metric(self, self.metric, self.trainer.storage.histories())

    def state_dict(self) -> dict[str, Any]:
        return {"metric": (self.metric, self.mode), "count": (self.best, self.waited, self.seen_at)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["metric"] == (self.metric, self.mode):
            self.best, self.waited, self.seen_at = state_dict["count"]


@HOOK_REGISTRY.register()
class EarlyStopping(MetricMonitor):
    """Stops training once `patience` evaluations in a row have not improved `metric`.

    Rank 0 decides, so the other ranks need not record the metric.

    Args:
        metric: a key of `metrics.json`.
        mode: `max` or `min`; by default `min` for a loss, an error or a perplexity.
        min_delta: an improvement must be larger than this.
    """

    def __init__(
        self, metric: str, patience: int, mode: str | None = None, min_delta: float = 0.0
    ) -> None:
        super().__init__(metric, patience, mode, min_delta)

    def before_train(self) -> None:
        super().before_train()
        # At `seen_at` itself the request is still in the checkpoint, and one more step is due.
        if self.waited >= self.patience and self.trainer.finished_iter > self.seen_at:
            self.trainer.request_stop(f"{self.describe()}. Raise the patience to continue.")

    def look(self) -> tuple[float, int] | None:
        if self.waited >= self.patience or not comm.is_main_process():
            return None
        latest = self.trainer.storage.peek(self.metric)
        return latest if latest and latest[1] == self.trainer.iter else None

    def run_out(self) -> None:
        self.trainer.request_stop(f"{self.describe()}.")


@HOOK_REGISTRY.register()
class ReduceLROnPlateau(MetricMonitor):
    """Multiplies the learning rates by `factor` after `patience` evaluations without improvement.

    The schedule and its warm-up continue from the lower base rates. All ranks use rank 0's value.

    Args:
        metric, mode, min_delta: as for `EarlyStopping`.
        min_lr: the lower bound of the base rates.
        period: how often to read the metric; by default after each periodic evaluation.
    """

    def __init__(
        self,
        metric: str,
        patience: int,
        mode: str | None = None,
        factor: float = 0.1,
        min_lr: float = 0.0,
        min_delta: float = 0.0,
        period: int | str = 0,
    ) -> None:
        super().__init__(metric, patience, mode, min_delta)
        self._factor = as_number(self, "factor", factor, lambda f: 0 < f < 1, "0 < factor < 1")
        self._min_lr = as_number(self, "min_lr", min_lr, lambda rate: rate >= 0, "0 or more")
        self._period = Period.of(period)

    def before_train(self) -> None:
        super().before_train()
        trainer = self.trainer
        require_every_rank(self, "the others would keep the old rate")
        shared = [h for h in trainer.hooks if isinstance(h, EvalHook) and trainer.on_all_ranks(h)]
        self._periods = [self._period] if self._period.count else [h.period for h in shared]
        if not any(period.count for period in self._periods):
            raise InputError(
                "ReduceLROnPlateau reads its metric after each periodic evaluation, and there is "
                "none. Set TEST.EVAL_PERIOD, add ValidationLoss, or give it a period."
            )
        schedulers = [h.scheduler for h in trainer.hooks if isinstance(h, LRScheduler)]
        self._schedulers = [each for each in schedulers if each is not None]
        if others := [each for each in self._schedulers if not isinstance(each, LRMultiplier)]:
            raise InputError(
                f"{type(others[0]).__name__} may undo what ReduceLROnPlateau does. Use an "
                "LRMultiplier, an fvcore ParamScheduler, or no scheduler."
            )

    def look(self) -> tuple[float, int] | None:
        if not any(period.is_due(self.trainer) for period in self._periods):
            return None
        self.trainer.storage.losses.share()
        return comm.broadcast(self.trainer.storage.peek(self.metric))

    def run_out(self) -> None:
        for objective in self.trainer.objectives:
            for group in objective.optimizer.param_groups:
                group["lr"] = self._lowered(group["lr"])
        for scheduler in self._schedulers:
            scheduler.base_lrs = [self._lowered(rate) for rate in scheduler.base_lrs]
            scheduler.step(scheduler.last_epoch)
        rate = self.trainer.optimizer.param_groups[0]["lr"]
        logger.info("%s. The learning rate is now %.3g.", self.describe(), rate)
        self.waited = 0

    def _lowered(self, rate: float) -> float:
        return max(rate * self._factor, min(rate, self._min_lr))
