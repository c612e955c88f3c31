"""The recent values of one scalar."""

import itertools
import statistics
from collections import deque
from typing import Any

import torch

HISTORY_LENGTH = 1000


class History:
    """The last `HISTORY_LENGTH` values with their iterations, and the mean of all there were.

    It reads like fvcore's `HistoryBuffer`, but can also be revised and saved.
    """

    __slots__ = ("_count", "_entries", "_sum", "smoothing_hint")

    def __init__(self, smoothing_hint: bool = True) -> None:
        self.smoothing_hint = smoothing_hint
        self._entries: deque[tuple[float, int]] = deque(maxlen=HISTORY_LENGTH)
        self._count = 0
        self._sum = 0.0

    def update(self, value: float, iteration: int) -> None:
        self._entries.append((value, iteration))
        self._count += 1
        self._sum += value

    def forget_from(self, iteration: int) -> None:
        """Take back the values of `iteration` and later."""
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
        self._entries.clear()
        self._entries.extend((value, int(at)) for value, at in state["entries"].tolist())
        self._count, self._sum, self.smoothing_hint = state["count"], state["sum"], state["smooth"]
