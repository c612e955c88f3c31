"""Keeping a recent copy of an object's state, at little cost to each step."""

import copy
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import torch

_STEPS_BETWEEN_LARGE_COPIES = 100
_MOST_VALUES = 1000
_ELEMENTS_PER_VALUE = 100  # arrays are copied that much faster than Python's objects


class StateCopy:
    """A copy of what `read` returns. A small state is copied at each step, a large one seldom."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self.state: Any = None
        self.is_current = False
        self._read = read
        self._steps = 0
        self._is_small = True

    def update(self, force: bool = False) -> None:
        """Call this once in each step. `is_current` then says whether `state` was renewed."""
        measure = self._steps % _STEPS_BETWEEN_LARGE_COPIES == 0
        self._steps += 1
        self.is_current = self._is_small or measure or force
        if self.is_current:
            state = self._read()
            self._is_small = _size(state) <= _MOST_VALUES if measure else self._is_small
            try:
                self.state = copy.deepcopy(state)
            except (TypeError, RuntimeError):  # it holds a lock, or a tensor with a graph
                self.state, self.is_current, self._is_small = None, False, False


def _size(state: Any) -> float:
    if isinstance(state, torch.Tensor | np.ndarray):
        return 1 + np.prod(state.shape) / _ELEMENTS_PER_VALUE
    if isinstance(state, Collection) and not isinstance(state, str | bytes):
        return sum(map(_size, state.values() if isinstance(state, Mapping) else state))
    return 1
