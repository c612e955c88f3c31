"""The hook that stops training after a given time."""

import re
import time
from datetime import timedelta

from engine.loop.hook_base import HOOK_REGISTRY, HookBase

from .checks import as_number


@HOOK_REGISTRY.register()
class TimeLimit(HookBase):
    """Stops training, with a checkpoint to resume from, once this launch has trained for `limit`.

    Args:
        limit: seconds, or text such as `90m`, `3h30m`, `2d` or `3:30:00`. Leave time for the
            start-up, two more steps, the final checkpoint and the final evaluation.
    """

    def __init__(self, limit: float | str | timedelta) -> None:
        wanted = "seconds, or text such as 90m, 3h30m or 3:30:00"
        self._seconds = as_number(self, "limit", _in_seconds(limit), lambda s: s > 0, wanted)

    def before_train(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def after_step(self) -> None:
        if time.monotonic() >= self._deadline:
            limit = timedelta(seconds=self._seconds)
            self.trainer.request_stop(f"the time limit of {limit} is up. Resume to continue.")


def _in_seconds(limit: object) -> object:
    """Parse `limit` as seconds. Return it unchanged if it is not a duration."""
    if isinstance(limit, timedelta):
        return limit.total_seconds()
    in_units = "".join(rf"(?:(\d+(?:\.\d+)?) ?{unit} ?)?" for unit in "dhms")
    for form in (r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", in_units):
        if (match := re.fullmatch(form, str(limit).strip().lower())) and any(match.groups()):
            days, hours, minutes, seconds = map(float, match.groups("0"))
            return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    return limit
