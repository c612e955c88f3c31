"""The recent values of one scalar."""

import itertools
import math
import statistics
from collections import deque
from typing import Any

import torch

HISTORY_LENGTH = 1000
_EMPTY_CACHE = (-1, 0, 0.0)


class History:
    """The last `HISTORY_LENGTH` values with their iterations, and the mean of all values.

    It has the methods of fvcore's `HistoryBuffer`, and can also be truncated and saved.
    """

    __slots__ = ("_count", "_entries", "_smoothed", "_sum", "smoothing_hint")

    def __init__(self, smoothing_hint: bool = True) -> None:
        self.smoothing_hint = smoothing_hint
        self._entries: deque[tuple[float, int]] = deque(maxlen=HISTORY_LENGTH)
        self._count = 0
        self._sum = 0.0
        self._smoothed = _EMPTY_CACHE  # (count, window size, median)

    def update(self, value: float, iteration: int) -> None:
        self._entries.append((value, iteration))
        self._count += 1
        self._sum += value

    def keep(self, count: int) -> None:
        """Keep at least the last `count` values from here on."""
        self._entries = deque(self._entries, max(count, self._entries.maxlen or 0))

    def forget_from(self, iteration: int) -> None:
        """Remove the values of `iteration` and later."""
        self._smoothed = _EMPTY_CACHE
        while self._entries and self._entries[-1][1] >= iteration:
            self._sum -= self._entries.pop()[0]
            self._count -= 1

    def last(self, count: int) -> list[tuple[float, int]]:
        """Return up to `count` (value, iteration) pairs, newest first."""
        return list(itertools.islice(reversed(self._entries), count))

    def values(self) -> list[tuple[float, int]]:
        """Return the (value, iteration) pairs, oldest first."""
        return list(self._entries)

    _data = property(values)  # its name in fvcore

    def latest(self) -> float:
        return self._entries[-1][0]

    def recent(self, window_size: int) -> list[float]:
        """Return the values within `window_size` iterations of the newest."""
        oldest = self._entries[-1][1] - window_size
        return [value for value, iteration in self.last(window_size) if iteration > oldest]

    def smoothed(self, window_size: int) -> tuple[float, int]:
        """Return the newest pair, with the median of the finite `recent` values if smoothed."""
        newest = self._entries[-1]
        if not self.smoothing_hint:
            return newest
        if self._smoothed[:2] != (self._count, window_size):  # cached for the other writers
            finite = [*filter(math.isfinite, self.recent(window_size))] or [newest[0]]
            self._smoothed = self._count, window_size, statistics.median(finite)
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
        self._smoothed = _EMPTY_CACHE
        self._entries.clear()
        self.keep(len(state["entries"]))
        self._entries.extend((value, int(at)) for value, at in state["entries"].tolist())
        self._count, self._sum, self.smoothing_hint = state["count"], state["sum"], state["smooth"]
