"""Reads a loader that has `state_dict` and `load_state_dict`."""

from collections.abc import Callable, Iterator
from typing import Any

from engine.utils import report_progress
from engine.utils.state_copy import StateCopy

from ..workers import start_iterator
from .base import Position, Reader, State
from .generators import PrivateGenerators
from .object_state import parts_of
from .state_trial import continues_after_load
from .stateful_loader import StatefulLoader


class StatefulReader(Reader):
    """A large state is copied seldom, so a marked one may need some batches to be read again."""

    key = "state"

    def __init__(self, loader: Any, private: PrivateGenerators | None) -> None:
        super().__init__(loader, private)
        self._batches: Iterator[Any] = iter(())
        self._read_state = _state_reader(loader, private)
        copies = not isinstance(loader, StatefulLoader)
        self._copy = StateCopy(self._read_state, keeps_large=True, copies=copies)
        self._copied_at: int | None = None  # in this pass

    def load(self, state: State, changed: set[str]) -> State | None:
        if state.get("replay"):
            return state
        # At once, since a hook may look at the loader before training starts.
        self.loader.load_state_dict(state["loader"])
        return {"private": state.get("private")}

    def open(self, position: Position, state: State | None) -> None:
        self._batches, self._copied_at = iter(()), None
        if state and "loader" in state:
            self.loader.load_state_dict(state["loader"])
        self._batches = self._call(start_iterator, self.loader)
        if self._private and state and state.get("private"):
            self._private.load(state["private"])  # only now, since the start may have drawn
        for _ in range(state.get("replay", 0) if state else 0):
            self._call(next, self._batches, None)
            report_progress()

    def read(self) -> Any:
        return self._call(next, self._batches)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._private.call(function, *arguments) if self._private else function(*arguments)

    def mark(self, taken: int) -> Callable[[], State | None]:
        self._copy.update(force=self._copied_at is None)
        if self._copy.is_current:
            self._copied_at = taken
        state, replay = self._copy.state, taken - (self._copied_at or 0)
        return lambda: state and state | {"replay": replay}

    def state(self) -> State | None:
        return self._read_state()

    def state_before_opening(self, state: State | None) -> State | None:
        return state if state and "loader" in state else self._read_state() | (state or {})


def _state_reader(loader: Any, private: PrivateGenerators | None) -> Callable[[], State]:
    """It is no method, since a reference cycle would keep the workers alive."""
    return lambda: {"loader": loader.state_dict(), "private": private and private.states()}


class DatasetStateReader(StatefulReader):
    """Reads a `DataLoader` whose iterable data set has a state."""

    key = "dataset"

    def __init__(self, loader: Any, private: PrivateGenerators | None) -> None:
        is_wrapped = isinstance(loader, StatefulLoader)
        super().__init__(loader if is_wrapped else StatefulLoader(loader), private)
        self.draws = not loader.num_workers

    def examine(self) -> None:
        if any(map(_is_shuffle_buffer, parts_of(self.loader.dataset).values())):
            self.inexact = (
                "The state of a streaming data set leaves out the contents of its shuffle buffer, "
                "so a resume skips those samples. Shuffle it beforehand, or only its shards."
            )
        elif not self.inexact and not continues_after_load(self.loader.loader):
            self.inexact = (
                "In a trial, the data set gave other samples after load_state_dict than it did "
                "after state_dict. Its state leaves something out, such as the contents of a "
                "shuffle buffer, and a resume may skip or repeat samples."
            )

    def setup(self) -> dict[str, Any]:
        return {"workers": self.loader.num_workers}

    def load(self, state: State, changed: set[str]) -> State | None:
        # Each rank's position is in its own share of the data, and the shares are others now.
        return None if "ranks" in changed else super().load(state, changed)


def _is_shuffle_buffer(part: Any) -> bool:
    """A trial can miss that of `datasets`, whose state is complete until it is first refilled."""
    return type(part).__name__ == "BufferShuffledExamplesIterable" and part.buffer_size > 1
