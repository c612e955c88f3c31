"""Lowering the learning rate when a metric stalls."""

import logging

from engine import comm
from engine.loop.period import Period
from engine.solver import LRMultiplier
from engine.utils import InputError

from .evaluation import EvalHook
from .patience import PatientHook
from .registry import HOOK_REGISTRY
from .requirements import checked_number, require_every_rank
from .scheduler import LRScheduler

logger = logging.getLogger(__name__)


@HOOK_REGISTRY.register()
class ReduceLROnPlateau(PatientHook):
    """Multiplies the learning rates by `factor` whenever `patience` evaluations bring no gain.

    The schedule and its warm-up go on, from the lower base rates. All ranks follow rank 0's value.

    Args:
        metric, mode, min_delta: as for `EarlyStopping`.
        min_lr: no base rate is taken below this.
        period: when to look at the metric; by default after each periodic evaluation.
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
        self._factor = checked_number(self, "factor", factor, lambda f: 0 < f < 1, "0 < factor < 1")
        self._min_lr = checked_number(self, "min_lr", min_lr, lambda rate: rate >= 0, "0 or more")
        self._period = Period.of(period)

    def before_train(self) -> None:
        super().before_train()
        trainer = self.trainer
        require_every_rank(self, "the others would keep the old rate")
        shared = [h for h in trainer.hooks if isinstance(h, EvalHook) and trainer.on_all_ranks(h)]
        self._periods = [self._period] if self._period.count else [h.period for h in shared]
        if not any(period.count for period in self._periods):
            raise InputError(
                "ReduceLROnPlateau looks after each periodic evaluation, and there is none. Set "
                "TEST.EVAL_PERIOD, add ValidationLoss, or give it a period."
            )
        self._schedulers = [h.scheduler for h in trainer.hooks if isinstance(h, LRScheduler)]
        if foreign := [each for each in self._schedulers if not isinstance(each, LRMultiplier)]:
            raise InputError(
                f"{type(foreign[0]).__name__} may undo what ReduceLROnPlateau does. Use an "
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
