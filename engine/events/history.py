"""The recent values of one scalar."""

import itertools
import statistics
from collections import deque
from typing import Any

import torch

HISTORY_LENGTH = 1000
_NOT_KNOWN = (-1, 0, 0.0)


class History:
    """The last `HISTORY_LENGTH` values with their iterations, and the mean of all there were.

    It reads like fvcore's `HistoryBuffer`, but can also be revised and saved.
    """

    __slots__ = ("_count", "_entries", "_smoothed", "_sum", "smoothing_hint")

    def __init__(self, smoothing_hint: bool = True) -> None:
        self.smoothing_hint = smoothing_hint
        self._entries: deque[tuple[float, int]] = deque(maxlen=HISTORY_LENGTH)
        self._count = 0
        self._sum = 0.0
        self._smoothed = _NOT_KNOWN  # the count and the window that it was for, and its value

    def update(self, value: float, iteration: int) -> None:
        self._entries.append((value, iteration))
        self._count += 1
        self._sum += value

    def forget_from(self, iteration: int) -> None:
        """Take back the values of `iteration` and later."""
        self._smoothed = _NOT_KNOWN
        while self._entries and self._entries[-1][1] >= iteration:
            self._sum -= self._entries.pop()[0]
            self._count -= 1

    def last(self, count: int) -> list[tuple[float, int]]:
        """Up to `count` pairs of value and iteration, newest first."""
        return list(itertools.islice(reversed(self._entries), count))

    def values(self) -> list[tuple[float, int]]:
        """The pairs of value and iteration, oldest first."""
        return list(self._entries)

    def latest(self) -> float:
        return self._entries[-1][0]

    def recent(self, window_size: int) -> list[float]:
        """The values that lie within `window_size` iterations of the newest."""
        oldest = self._entries[-1][1] - window_size
        return [value for value, iteration in self.last(window_size) if iteration > oldest]

    def smoothed(self, window_size: int) -> tuple[float, int]:
        """The newest pair, with the median of the `recent` values if smoothing was hinted."""
        newest = self._entries[-1]
        if not self.smoothing_hint:
            return newest
        if self._smoothed[:2] != (self._count, window_size):  # each writer asks for the same
            self._smoothed = self._count, window_size, statistics.median(self.recent(window_size))
        return self._smoothed[2], newest[1]

    def median(self, window_size: int) -> float:
        return statistics.median([value for value, _ in self.last(window_size)])

    def avg(self, window_size: int) -> float:
        values = [value for value, _ in self.last(window_size)]
        return sum(values) / len(values)

    def global_avg(self) -> float:
        return self._sum / self._count

    def __len__(self) -> int:
        return len(self._entries)

    def state_dict(self) -> dict[str, Any]:
        entries = torch.tensor(list(self._entries), dtype=torch.float64)
        return {
            "entries": entries,
            "count": self._count,
            "sum": self._sum,
            "smooth": self.smoothing_hint,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._smoothed = _NOT_KNOWN
        self._entries.clear()
        self._entries.extend((value, int(at)) for value, at in state["entries"].tolist())
        self._count, self._sum, self.smoothing_hint = state["count"], state["sum"], state["smooth"]
