"""What the hooks share that wait for a metric to stop improving."""

import logging
import math
import re
from typing import Any

from engine import comm
from engine.loop.hook_base import Priority
from engine.train_loop import HookBase
from engine.utils import InputError
from engine.utils.registry import is_built_in

from .callback import CallbackHook
from .evaluation import EvalHook
from .requirements import checked_count, checked_number, require_metric

logger = logging.getLogger(__name__)

_LOWER_IS_BETTER = re.compile("loss|error|perplexity", re.IGNORECASE)


class PatientHook(HookBase):
    """Counts the values of `metric` since its best one. A tie, or NaN, is no gain.

    Attributes:
        best: the best value so far.
        waited: how many have come since.
        seen_at: the iteration of the newest.
    """

    priority = Priority.SELECTION
    same_on_all_ranks = True

    def __init__(self, metric: str, patience: int, mode: str | None, min_delta: float) -> None:
        self.metric = str(metric)
        self.patience = checked_count(self, "patience", patience)
        self.mode = mode or ("min" if _LOWER_IS_BETTER.search(self.metric) else "max")
        if self.mode not in ("min", "max"):
            raise InputError(f"{type(self).__name__}'s mode is {mode!r}. Use max or min.")
        self._min_delta = checked_number(
            self, "min_delta", min_delta, lambda d: d >= 0, "0 or more"
        )
        self.best: float | None = None
        self.waited = 0
        self.seen_at = -1
        self._yet_to_evaluate: list[EvalHook] = []

    def before_train(self) -> None:
        hooks = self.trainer.hooks
        # A user's hook may record the metric at any time, so then only the end can tell.
        predictable = all(is_built_in(h) and not isinstance(h, CallbackHook) for h in hooks)
        periodic = [h for h in hooks if isinstance(h, EvalHook) and h.period.count]
        self._yet_to_evaluate = periodic if predictable else []

    def after_step(self) -> None:
        # The last step's evaluation comes only in after_train.
        if self._yet_to_evaluate and not self.trainer.is_last_step:
            hooks = self._yet_to_evaluate
            self._yet_to_evaluate = [h for h in hooks if not h.period.is_due(self.trainer)]
            if not self._yet_to_evaluate:
                self._require_metric()
        newest = self.look()
        if newest is not None and newest[1] > self.seen_at:
            value, self.seen_at = newest
            improved = self._improves(value)
            self.best, self.waited = (value, 0) if improved else (self.best, self.waited + 1)
        if self.waited >= self.patience:
            self.run_out()

    def after_train(self) -> None:
        trainer, self._yet_to_evaluate = self.trainer, []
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
        """The metric's newest value and its iteration, if this is a step at which to count it."""
        raise NotImplementedError

    def run_out(self) -> None:
        """Act on `patience` values in a row without a gain."""
        raise NotImplementedError

    def describe(self) -> str:
        """Why the patience has run out."""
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
