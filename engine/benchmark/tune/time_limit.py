"""The search's time limit, and the progress bar that shows it."""

import math
import time

from tqdm import tqdm

_HANG_FACTOR, _HANG_SECONDS = 5, 15.0
_SHARE_FOR_A_HANG = 1 / 3  # of the remaining time, so that the search can go on afterwards


class OutOfTime(Exception):
    """The time limit has been reached."""


class TimeLimit:
    """Counts the seconds from its construction.

    Attributes:
        reserved: the last seconds, which are kept for confirming the result.
    """

    def __init__(self, seconds: float = math.inf) -> None:
        self.seconds = seconds
        self.reserved = 0.0
        self._began = time.monotonic()
        self._bar = tqdm(
            total=seconds,
            bar_format="Tuning |{bar:20}| {n:.0f} of at most {total:.0f} s: {desc}",
            leave=False,
            disable=None if seconds < math.inf else True,
        )

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def remaining(self) -> float:
        return self.seconds - self.reserved - self.elapsed

    def show(self, activity: str) -> None:
        self._bar.set_description_str(activity)

    def check(self) -> None:
        """Advance the bar, and raise `OutOfTime` at the limit."""
        if self.remaining <= 0:
            raise OutOfTime
        self._bar.update(self.elapsed - self._bar.n)

    def timeout(self, usual_seconds: float) -> float:
        """Return after how long to give up on work that took the starting config so long."""
        affordable = max(self.remaining * _SHARE_FOR_A_HANG, 2 * usual_seconds)
        return min(_HANG_FACTOR * usual_seconds + _HANG_SECONDS, affordable)

    def close(self) -> None:
        self._bar.close()
