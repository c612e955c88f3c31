"""The hook that saves the best model."""

import logging
import math
from contextlib import ExitStack
from typing import Any

from fvcore.common.checkpoint import Checkpointer

from engine import comm
from engine.checkpoint.checkpointer import SaveOptions, save_with
from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.loop.period import Period
from engine.utils import InputError

from .checks import require_metric, require_whole_model

logger = logging.getLogger(__name__)


@HOOK_REGISTRY.register()
class BestCheckpointer(HookBase):
    """Saves `file_prefix` whenever `val_metric` improves on its best value. A tie does not.

    Args:
        eval_period: how often to check, as for `EvalHook`. It also checks at the end.
        val_metric: a key of `metrics.json`.
        mode: `max` or `min`.
    """

    priority = Priority.SELECTION
    same_on_all_ranks = True
    _timed_as = "saves"

    def __init__(
        self,
        eval_period: int | str,
        checkpointer: Checkpointer,
        val_metric: str,
        mode: str = "max",
        file_prefix: str = "model_best",
    ) -> None:
        if mode not in ("max", "min"):
            raise InputError(f"BestCheckpointer's mode is {mode!r}. Use max or min.")
        self._period = Period.of(eval_period)
        self._checkpointer = checkpointer
        self._metric = val_metric
        self._sign = 1 if mode == "max" else -1
        self._file_prefix = file_prefix
        self.best_metric: float | None = None
        self.best_iter: int | None = None

    def before_train(self) -> None:
        require_whole_model(self)

    def after_step(self) -> None:
        # The last iteration's evaluation comes in after_train.
        if self._period.is_due(self.trainer) and self.trainer.iter + 1 != self.trainer.max_iter:
            self._save_if_best()

    def after_train(self) -> None:
        if self.trainer.error is None:
            self._save_if_best()

    def _speed_advice(self) -> str:
        return ""  # it saves only after an evaluation, which has its own advice

    def _save_if_best(self) -> None:
        trainer = self.trainer
        value, iteration = _latest_metric(self, self._metric)
        if iteration < trainer.finished_iter:  # the value belongs to older weights
            return
        if not math.isfinite(value):
            logger.warning("%s is %s, which cannot be the best.", self._metric, value)
        elif self.best_metric is None or self._sign * value > self._sign * self.best_metric:
            self.best_metric, self.best_iter = value, trainer.finished_iter
            logger.info("%s is %.5g, the best so far.", self._metric, value)
            options = SaveOptions(together=trainer.on_all_ranks(self), latest=False)
            with ExitStack() as stack:
                for hook in trainer.hooks:
                    stack.enter_context(hook.around_evaluation())
                save_with(self._checkpointer, self._file_prefix, options, iteration=self.best_iter)

    def state_dict(self) -> dict[str, Any]:
        return {"metric": (self._metric, self._sign), "best": (self.best_metric, self.best_iter)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["metric"] == (self._metric, self._sign):
            self.best_metric, self.best_iter = state_dict["best"]


def _latest_metric(hook: HookBase, name: str) -> tuple[float, int]:
    """Return rank 0's latest value of `name` and its iteration. Raise if there is none."""
    trainer = hook.trainer
    together = trainer.on_all_ranks(hook)
    if together:
        trainer.storage.losses.share()
    latest = trainer.storage.latest()
    latest = comm.broadcast(latest) if together else latest
    require_metric(hook, name, latest)
    return latest[name]
