"""Gives torch's `ReduceLROnPlateau` its metric."""

import logging
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from engine import comm
from engine.events.history import HISTORY_LENGTH
from engine.loop.hook_base import HookBase
from engine.loop.period import Period
from engine.utils import InputError

from .checks import require_every_rank, require_metric
from .evaluation import EvalHook
from .validation_loss import ValidationLoss

logger = logging.getLogger(__name__)

_TRAINING_LOSS = "total_loss"
_FIT_LOSS = "val/loss"


class PlateauMetric:
    """Steps a `ReduceLROnPlateau` for `hook`, with rank 0's value on all ranks.

    Args:
        metric: by default the validation loss if there is one, or else the mean training loss
            since the scheduler's last step.
        period: by default that of the evaluations, or else an epoch.
    """

    def __init__(self, hook: HookBase, metric: str, period: Period) -> None:
        self._hook, self._metric, self._period = hook, metric, period
        self._seen_at = -1
        self._is_waiting = False

    def start(self, scheduler: ReduceLROnPlateau) -> None:
        """Choose the metric and the period. Call this from `before_train`."""
        trainer = self._hook.trainer
        require_every_rank(self._hook, "with ReduceLROnPlateau the others would keep the old rate")
        if not self._metric and scheduler.mode == "max":
            raise InputError(
                "ReduceLROnPlateau has mode='max', and by default it gets a loss. Name the metric "
                "with SOLVER.PLATEAU_METRIC, or with hooks.LRScheduler(metric=...)."
            )
        shared = [h for h in trainer.hooks if isinstance(h, EvalHook) and trainer.on_all_ranks(h)]
        periodic = [hook for hook in shared if hook.period.count]
        losses = [hook for hook in periodic if isinstance(hook, ValidationLoss)]
        self._names = [self._metric] if self._metric else [_FIT_LOSS, _TRAINING_LOSS]
        if losses and not self._metric:
            self._names, periodic = [f"{losses[0].prefix}/total_loss"], [losses[0]]
        self._periods = [self._period] if self._period.count else [h.period for h in periodic]
        self._not_yet_due, self._has_evaluations = list(self._periods), bool(periodic)
        self._scheduler = scheduler

    def after_step(self) -> None:
        """Step the scheduler if that is due. Call this after the step's evaluation."""
        trainer = self._hook.trainer
        has_epochs = trainer.ranks_share_epochs
        periods = self._periods or [Period(1, True) if has_epochs else Period(HISTORY_LENGTH)]
        if due := [period for period in periods if period.is_due(trainer)]:
            self._not_yet_due = [period for period in self._not_yet_due if period not in due]
            # The last step's evaluation comes only in `after_train`.
            self._is_waiting = self._has_evaluations and trainer.iter + 1 == trainer.max_iter
            if not self._is_waiting:
                self._step()

    def after_train(self) -> None:
        if self._hook.trainer.error is not None:
            return
        if self._is_waiting:
            self._is_waiting = False
            self._step()
        elif self._seen_at < 0:
            logger.warning(
                "ReduceLROnPlateau was never stepped, as no evaluation or epoch ended in training. "
                "Evaluate during training, or give hooks.LRScheduler a period."
            )

    def _step(self) -> None:
        trainer = self._hook.trainer
        trainer.storage.losses.share()
        name, values = comm.broadcast(self._new_values() if comm.is_main_process() else ("", []))
        if not values:
            return
        if self._seen_at < 0:
            logger.info("ReduceLROnPlateau watches %s.", name)
        self._seen_at = values[0][1]
        before = [float(group["lr"]) for group in self._scheduler.optimizer.param_groups]
        self._scheduler.step(sum(value for value, _ in values) / len(values))
        after = [float(group["lr"]) for group in self._scheduler.optimizer.param_groups]
        if after != before:
            logger.info("%s has stopped improving. The learning rate is now %.3g.", name, after[0])

    def _new_values(self) -> Any:
        """Return the metric's name and the values to average, with their iterations."""
        histories = self._hook.trainer.storage.histories()
        name = next((name for name in self._names if name in histories), self._names[-1])
        if not self._not_yet_due:
            require_metric(self._hook, name, histories)
        if name not in histories:
            return name, []
        history = histories[name]
        latest = history.last(HISTORY_LENGTH if history.smoothing_hint else 1)
        recovery = self._hook.trainer._recovery
        skipped = recovery.skipped_iterations() if history.smoothing_hint else ()
        new = [entry for entry in latest if entry[1] > self._seen_at]
        return name, [entry for entry in new if entry[1] not in skipped]

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self._metric, "seen_at": self._seen_at, "waiting": self._is_waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen_at, self._is_waiting = state["seen_at"], state["waiting"]
