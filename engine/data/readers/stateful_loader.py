"""A loader that saves the state of an iterable data set in each of its workers."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from engine.protocols import Stateful, implements

from ..workers import start_iterator, worker_options
from .generators import global_states, set_global_states
from .object_state import ObjectState

_END = object()


def has_state(dataset: Any) -> bool:
    """Return whether `dataset` is an iterable data set that can save its position."""
    return isinstance(dataset, IterableDataset) and implements(dataset, Stateful)


class StatefulLoader:
    """Gives the batches of `loader`, and saves the state of its iterable data set in each worker.

    It reads through torchdata's `StatefulDataLoader`, and has the attributes of `loader`. If the
    data set has no state, then the state is that of the workers at the start of the pass.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self._running: Any = None
        self._loaded: Any = None
        self._seeds = ObjectState(loader.generator)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        state, self._loaded = self._loaded, None
        # A state holds a position for each worker, so its pass ends with as many workers.
        workers = state["workers"] if state else self.loader.num_workers
        running = self._running
        if running is None or not running.persistent_workers or running.num_workers != workers:
            running = self._running = self._build(workers)
        if state and "released" in state:
            self.dataset.load_state_dict(state["released"])
        elif state:
            running.load_state_dict(state["torchdata"])
        batches = start_iterator(running, self.dataset)
        if state:
            self._seeds.set_generators(state.get("generators", {}))
        return batches

    def _build(self, workers: int) -> Any:
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader = self.loader
        # Without workers, one object reads all passes.
        is_reused = self._running is not None and workers == self._running.num_workers == 0
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*set_vital")  # which torchdata 0.11 calls
            return StatefulDataLoader(
                self._running.dataset
                if is_reused
                else _SavedDataset(loader.dataset, loader.collate_fn),
                loader.batch_size,
                drop_last=loader.drop_last,
                collate_fn=loader.collate_fn,
                generator=loader.generator,
                snapshot_every_n_steps=1 if has_state(loader.dataset) else None,
                **worker_options(loader, num_workers=workers),
            )

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or self._running is None:
            return self._loaded or {}
        return {
            "workers": self._running.num_workers,
            "torchdata": self._running.state_dict(),
            "generators": self._seeds.generators(),
        }

    def load_state_dict(self, state: Any) -> None:
        """Load a state. It applies to the next iterator."""
        is_own = isinstance(state, dict) and (not state or {"torchdata", "released"} & {*state})
        # Version 0.1 read the data set without workers, and saved its state alone.
        self._loaded = state if is_own else {"workers": 0, "released": state}
        self._running = None


class _SavedDataset(IterableDataset[Any]):
    """Adds to the state of `dataset` what else a process needs to continue with it."""

    def __init__(self, dataset: Any, collate: Any) -> None:
        self._dataset, self._collate = dataset, collate
        self._objects: ObjectState | None = None
        self._iterator: Any = None
        self._has_ended = self._may_be_at_end = False
        self._loaded: dict[str, Any] | None = None
        # A data set may apply a state only when it is asked for a sample, so until then, the
        # state that it started from is reported.
        self._at_start: dict[str, Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        loaded, self._loaded = self._loaded, None
        self._at_start = loaded or self._state("new")
        self._has_ended = bool(loaded and loaded["phase"] == "ended")
        if self._has_ended:
            return iter(())
        self._iterator = iter(self._dataset)
        if loaded and loaded["iterator"]:
            self._iterator.load_state_dict(*loaded["iterator"])
        return self._samples()

    def _samples(self) -> Iterator[Any]:
        self._at_start = None
        # A `for` would call `__iter__` again, which resets a data set that is its own iterator.
        while (sample := next(self._iterator, _END)) is not _END:
            self._may_be_at_end = False
            yield sample
        if self._may_be_at_end:
            self._iterator, self._may_be_at_end = iter(self._dataset), False
            yield from self._samples()
        self._has_ended = True

    def state_dict(self) -> dict[str, Any]:
        return self._at_start or self._state("ended" if self._has_ended else "running")

    def _state(self, phase: str) -> dict[str, Any]:
        dataset, iterator = self._dataset, self._iterator
        is_used = iterator is not None or self._may_be_at_end
        has_own = phase == "running" and iterator is not dataset and implements(iterator, Stateful)
        state: dict[str, Any] = {
            "phase": phase,
            # These are lists of one state or none. torchdata finds changes by comparing with the
            # previous state, so a state must not hold the data set's own lists.
            "dataset": [copy.deepcopy(dataset.state_dict())]
            if is_used and has_state(dataset)
            else [],
            "iterator": [copy.deepcopy(iterator.state_dict())] if has_own else [],
        }
        objects = self._object_state()
        state["objects"] = objects.export(objects.capture())
        if get_worker_info():
            state["random"] = global_states()
            # `set_epoch` does not reach a persistent worker, but it does reach a new one.
            state["epoch"] = getattr(dataset, "__dict__", {}).get("epoch")
        return state

    def _object_state(self) -> ObjectState:
        if self._objects is None:  # in the worker, after its `worker_init_fn`
            parts = [self._collate] if has_state(self._dataset) else [self._collate, self._dataset]
            self._objects = ObjectState(parts)
        return self._objects

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state
        self._object_state().restore(state["objects"])
        if type(state.get("epoch")) is int:
            self._dataset.epoch = state["epoch"]
        if state["dataset"]:
            self._dataset.load_state_dict(*copy.deepcopy(state["dataset"]))
            # It is the state at the end of a pass, which some data sets first finish again.
            self._may_be_at_end = state["phase"] != "running"
        set_global_states(state.get("random", {}))
