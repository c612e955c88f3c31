"""The interface between the feed and each kind of loader."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from .generators import PrivateGenerators

State = dict[str, Any]


@dataclass(frozen=True)
class Position:
    """Where a reader starts.

    Attributes:
        epoch: the number of the pass.
        taken: how many of its batches have been used.
        wanted: the numbers of the batches that will be read. The others are skipped.
    """

    epoch: int
    taken: int
    wanted: range


class Reader:
    """Reads a loader pass by pass, and can start a pass at a saved position.

    Args:
        private: stands in for the global generators, if the loader must not use them.

    Attributes:
        key: the name of this reader's entry in the feed's state.
        draws: whether reading a batch may draw from the global generators.
        inexact: why a resume cannot be exact, if that is known.
        indices: those of the latest batch's samples, if the loader has indices.
        replacer, replaced: as for a `TrainLoader`, if the loader has indices.
    """

    key: ClassVar[str]

    def __init__(self, loader: Any, private: PrivateGenerators | None) -> None:
        self.loader = loader
        self.draws = True
        self.inexact: str | None = None
        self.indices: Any = None
        self.replacer: Any = None
        self.replaced: Any = None
        self._private = private
        if getattr(loader, "num_workers", 0) and getattr(loader, "in_order", True) is False:
            self.inexact = (
                "The loader has in_order=False, so its order depends on the speed of its workers."
            )

    def examine(self) -> None:
        """Look for a reason to set `inexact`, before a new run's first pass."""

    def why_no_replacement(self) -> str | None:
        """Return why samples that fail to load cannot be replaced, and the cure."""
        return (
            f"The training loader ({type(self.loader).__name__}) hides its samples' indices, as a "
            "generator, a wrapper or an iterable data set does. Use a plain DataLoader on a "
            "map-style data set"
        )

    def setup(self) -> dict[str, Any]:
        """Return the settings of the loader that a saved state is valid for, by their names."""
        return {}

    def load(self, state: State, changed: set[str]) -> State | None:
        """Return what `open` should get of a saved `state`.

        Args:
            changed: the settings that have changed since, such as `ranks` and `batches`.
        """
        raise NotImplementedError

    def open(self, position: Position, state: State | None) -> None:
        """Start a pass, or continue the one that `state` is from."""
        raise NotImplementedError

    def read(self) -> Any:
        """Return the next batch, or raise `StopIteration`."""
        raise NotImplementedError

    def skip(self) -> None:
        """Pass over the next batch, or raise `StopIteration`."""
        self.read()

    def mark(self, taken: int) -> Callable[[], State | None]:
        """Return a function that gives the present state later. This is called in each step."""
        raise NotImplementedError

    def state(self) -> State | None:
        """Return the state within the present pass."""
        raise NotImplementedError

    def state_before_opening(self, state: State | None) -> State | None:
        """Return the state between passes, given the one that `open` will get."""
        return state
