"""Ending training before its last iteration."""

import re
import time
from datetime import timedelta

from engine import comm
from engine.train_loop import HookBase

from .patience import PatientHook
from .registry import HOOK_REGISTRY
from .requirements import checked_number


@HOOK_REGISTRY.register()
class EarlyStopping(PatientHook):
    """Stops training once `patience` evaluations in a row have not improved `metric`.

    Rank 0 decides, so a metric that only it records will do.

    Args:
        metric: a key of `metrics.json`.
        mode: `max` or `min`; by default `min` for a loss, an error or a perplexity.
        min_delta: a gain must be larger than this.
    """

    def __init__(
        self, metric: str, patience: int, mode: str | None = None, min_delta: float = 0.0
    ) -> None:
        super().__init__(metric, patience, mode, min_delta)

    def before_train(self) -> None:
        super().before_train()
        # At `seen_at` itself the request is still in the checkpoint, and one more step is due.
        if self.waited >= self.patience and self.trainer.finished_iter > self.seen_at:
            self.trainer.request_stop(f"{self.describe()}. Raise the patience to train on.")

    def look(self) -> tuple[float, int] | None:
        if self.waited >= self.patience or not comm.is_main_process():
            return None
        newest = self.trainer.storage.peek(self.metric)
        return newest if newest and newest[1] == self.trainer.iter else None

    def run_out(self) -> None:
        self.trainer.request_stop(f"{self.describe()}.")


@HOOK_REGISTRY.register()
class TimeLimit(HookBase):
    """Stops training, with a checkpoint to resume from, once this launch has trained for `limit`.

    Args:
        limit: seconds, or text such as `90m`, `3h30m`, `2d` or `3:30:00`. Leave time for the
            start-up, two more steps, the final checkpoint and the final evaluation.
    """

    def __init__(self, limit: float | str | timedelta) -> None:
        wanted = "seconds, or text such as 90m, 3h30m or 3:30:00"
        self._seconds = checked_number(self, "limit", _in_seconds(limit), lambda s: s > 0, wanted)

    def before_train(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def after_step(self) -> None:
        if time.monotonic() >= self._deadline:
            limit = timedelta(seconds=self._seconds)
            self.trainer.request_stop(f"the time limit of {limit} is up. Resume to train on.")


def _in_seconds(limit: object) -> object:
    """The seconds that `limit` spells, or `limit` itself if it spells none."""
    if isinstance(limit, timedelta):
        return limit.total_seconds()
    in_units = "".join(rf"(?:(\d+(?:\.\d+)?) ?{unit} ?)?" for unit in "dhms")
    for form in (r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", in_units):
        if (match := re.fullmatch(form, str(limit).strip().lower())) and any(match.groups()):
            days, hours, minutes, seconds = map(float, match.groups("0"))
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return limit
