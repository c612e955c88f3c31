"""The search's time limit, and the progress bar that shows it."""

import math
import time

from tqdm import tqdm

_HANG_FACTOR, _HANG_SECONDS = 4, 15.0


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

    @property
    def affordable(self) -> float:
        """The time that a hang may take, if the search is to go on afterwards."""
        return self.remaining / 3

    def show(self, activity: str) -> None:
        self._bar.set_description_str(activity)

    def check(self, with_reserve: bool = False) -> None:
        """Advance the bar, and raise `OutOfTime` at the limit."""
        if self.remaining + (self.reserved if with_reserve else 0) <= 0:
            raise OutOfTime
        self._bar.update(self.elapsed - self._bar.n)

    def timeout(self, usual_seconds: float) -> float:
        """Return after how long to give up on work that took the starting config so long."""
        usual = _HANG_FACTOR * usual_seconds
        return max(min(usual + _HANG_SECONDS, self.affordable), usual)

    def close(self) -> None:
        self._bar.close()
