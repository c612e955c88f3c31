"""Keeping a recent copy of an object's state, at little cost to each step."""

import copy
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

_STEPS_BETWEEN_LARGE_COPIES = 100
_MOST_VALUES = 1000
_ELEMENTS_PER_VALUE = 100  # arrays are copied that much faster than Python's objects


class StateCopy:
    """A copy of what `read` returns, which is renewed at each step if the state is small.

    Args:
        keeps_large: copy a large state every hundredth step, instead of never.
        copies: False if `read` returns a copy already.
    """

    def __init__(
        self, read: Callable[[], Any], keeps_large: bool = False, copies: bool = True
    ) -> None:
        self.state: Any = None
        self.is_current = False
        self._read, self._keeps_large, self._copies = read, keeps_large, copies
        self._steps = 0
        self._is_small = True

    def update(self, force: bool = False) -> None:
        """Call this once in each step. `is_current` then says whether `state` was renewed."""
        is_due = force or self.state is None or self._steps % _STEPS_BETWEEN_LARGE_COPIES == 0
        self._steps += 1
        self.is_current = False
        if not (self._is_small or (is_due and self._keeps_large)):
            return
        self.state = None
        # The state may not exist before the first step, or may hold a lock.
        with suppress(Exception):
            state = self._read()
            self._is_small = _size(state) <= _MOST_VALUES if is_due else True
            if self._is_small or self._keeps_large:
                self.state = copy.deepcopy(state) if self._copies else state
                self.is_current = True


def _size(state: Any) -> float:
    if isinstance(state, torch.Tensor | np.ndarray):
        return 1 + np.prod(state.shape) / _ELEMENTS_PER_VALUE
    if isinstance(state, Collection) and not isinstance(state, str | bytes):
        return sum(map(_size, state.values() if isinstance(state, Mapping) else state))
    return 1
