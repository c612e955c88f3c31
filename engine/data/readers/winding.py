"""Reads a loader that has no state. A resume reads the used batches of its pass again."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe
from tqdm import tqdm

from engine import comm
from engine.utils import report_progress

from ..workers import is_standard, start_iterator
from .base import Position, Reader, State
from .generators import PrivateGenerators
from .object_state import ObjectState, parts_of
from .replay import RecordedPass
from .stateful_loader import StatefulLoader


class WindingReader(Reader):
    """Reads any iterable of batches."""

    key = "winding"

    def __init__(self, loader: Any, private: PrivateGenerators | None) -> None:
        super().__init__(loader, private)
        in_workers = is_standard(loader) and loader.num_workers > 0
        self.draws = not in_workers and type(loader) not in (list, tuple)
        self._objects = ObjectState(None if type(loader) in (list, tuple) else loader)
        self._pass: RecordedPass | None = None
        self._source = loader
        # Persistent workers begin a pass with what the previous ones left in their generators.
        if in_workers and loader.persistent_workers and _can_be_wrapped(loader.dataset):
            self._source = StatefulLoader(loader)
        self._workers_state: Any = None
        self._is_first = True  # whether this pass has started the loader's persistent workers

    def examine(self) -> None:
        if any(map(_is_unseeded_stage, parts_of(self.loader).values())):
            self.inexact = (
                "The webdataset pipeline shuffles with a seed from the clock. Use shuffle(size, "
                "seed=...) or detshuffle, and ResampledShards(deterministic=True)."
            )

    def setup(self) -> dict[str, Any]:
        return {"workers": getattr(self.loader, "num_workers", None)}

    def load(self, state: State, changed: set[str]) -> State | None:
        return None if changed else state

    def open(self, position: Position, state: State | None) -> None:
        if self._pass and isinstance(self.loader, Iterator) and (state or position.taken):
            if position.taken != self._pass.calls:
                self.inexact = "The loader is an iterator that has been used, so it cannot go back."
            return  # winding would pass over batches that were never used
        self._is_first, self._pass = state["is_first"] if state else self._pass is None, None
        if state and state["workers"]:
            self._source.load_state_dict(state["workers"])
        elif state and not self._is_first:
            self._start_persistent_workers()
        recorded = RecordedPass(self._objects, self._private, self.draws, state and state["pass"])
        recorded.open(self._start)
        self._pass = recorded
        if position.taken or state:
            self._wind(recorded, position.taken)

    def _start(self) -> Iterator[Any]:
        batches = start_iterator(self._source)
        if self._source is not self.loader:
            self._workers_state = self._source.state_dict()
        return batches

    def _start_persistent_workers(self) -> None:
        """torch draws a seed only in their first pass, and the sampler draws after it."""
        for part in parts_of(self.loader, only_stages=True).values():
            if isinstance(part, DataLoader) and part.persistent_workers:
                start_iterator(part)

    def _wind(self, recorded: RecordedPass, count: int) -> None:
        with tqdm(
            desc="Winding the data forward",
            total=count,
            unit="batch",
            disable=not (count and comm.is_main_process()),
            mininterval=0.1 if sys.stderr.isatty() else 10,
        ) as bar:
            for batches in (recorded.catch_up(), _until(recorded, count)):
                for _ in batches:
                    bar.update()
                    report_progress()
        if recorded.differs:
            self.inexact = (
                "The loader gives other batches than before the checkpoint. Unless the data was "
                "edited, it draws from a generator that is not seeded, or has state that cannot be "
                "found, such as that of persistent workers inside another iterable."
            )

    def read(self) -> Any:
        assert self._pass
        return next(self._pass)

    def mark(self, taken: int) -> Callable[[], State | None]:
        assert self._pass
        recorded, rest = self._pass, {"workers": self._workers_state, "is_first": self._is_first}
        calls = recorded.calls
        return lambda: rest | {"pass": recorded.state(calls)}

    def state(self) -> State | None:
        rest = {"workers": self._workers_state, "is_first": self._is_first}
        return rest | {"pass": self._pass.state()} if self._pass else None


def _until(recorded: RecordedPass, calls: int) -> Iterator[None]:
    end = object()
    while recorded.calls < calls and next(recorded, end) is not end:
        yield


def _can_be_wrapped(dataset: Any) -> bool:
    """torch splits a data pipe over the workers only if it is the loader's data set."""
    return isinstance(dataset, IterableDataset) and not isinstance(dataset, IterDataPipe)


def _is_unseeded_stage(part: Any) -> bool:
    kind = type(part)
    if not kind.__module__.startswith("webdataset."):
        return False
    if kind.__name__ == "ResampledShards":
        return not part.deterministic
    if kind.__name__ == "FilterFunction" and getattr(part.f, "__name__", "") == "_shuffle":
        return len(part.args) < 3 and part.kw.get("seed") is None and part.kw.get("rng") is None
    return False
