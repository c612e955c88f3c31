"""Random numbers that are a function of a seed and a sample's position in the stream."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(words: NDArray[Any]) -> NDArray[np.uint64]:
    """Apply SplitMix64's bijection, which maps adjacent counters to unrelated words."""
    words = words + _GOLDEN
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


class CounterRandom:
    """One stream of random numbers for each sample of a batch, with no generator to seed.

    The numbers of a sample do not depend on the other samples in its batch.
    """

    def __init__(self, seed: int, positions: range) -> None:
        self.seed = seed
        self.positions = positions
        self._drawn = 0

    def _keys(self) -> NDArray[np.uint64]:
        at = self.positions
        run = _mix(np.array([self.seed % 2**64], dtype=np.uint64))
        return _mix(run + np.arange(at.start, at.stop, at.step, dtype=np.uint64))

    def seeds(self) -> list[int]:
        """Return a 63-bit seed for each sample."""
        return (self._keys() >> np.uint64(1)).tolist()

    def uniform(self, count: int = 1) -> torch.Tensor:
        """Return each sample's next `count` numbers in [0, 1), as a `[samples, count]` tensor."""
        counters = np.arange(self._drawn, self._drawn + count, dtype=np.uint64) * _GOLDEN
        self._drawn += count
        words = _mix(self._keys()[:, None] + counters)
        return torch.from_numpy((words >> np.uint64(40)).astype(np.float32) * np.float32(2**-24))
