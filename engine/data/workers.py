"""Loader workers that ignore a signal to the whole job, report errors, and exit with their rank."""

import functools
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeGuard

import torch
from torch.utils.data import DataLoader, get_worker_info

from engine.utils.signals import STOP_SIGNALS, stop_signals, stop_signals_blocked
from engine.utils.tensors import map_tensors, pinned

from .failed_samples import note_sample_in_traceback

_THREAD_NAME = "exit with rank"
_LIBRARIES = ("torch", "torchdata")
_WORKER_OPTIONS = (
    *("num_workers", "persistent_workers", "prefetch_factor", "worker_init_fn", "timeout"),
    *("multiprocessing_context", "in_order", "pin_memory"),
)


def is_standard(loader: Any) -> TypeGuard[DataLoader[Any]]:
    """Return whether `loader` iterates and saves as torch's or torchdata's own class does."""
    if not isinstance(loader, DataLoader):
        return False
    bases = (c for c in type(loader).__mro__ if c.__module__.split(".")[0] not in _LIBRARIES)
    own = {name for base in bases for name in vars(base)}
    return not (
        own & {"__iter__", "state_dict"} or "_get_iterator" in own or "_index_sampler" in own
    )


def has_live_workers(loader: DataLoader[Any]) -> bool:
    """Return whether the persistent workers of `loader` have been started."""
    return getattr(loader, "_iterator", None) is not None


@contextmanager
def temporary_workers(loaders: Iterable[DataLoader[Any]]) -> Iterator[None]:
    """End the persistent workers that `loaders` start in the block."""
    idle = [loader for loader in loaders if not has_live_workers(loader)]
    try:
        yield
    finally:
        for loader in idle:
            loader._iterator = None


def worker_options(loader: DataLoader[Any], **changes: Any) -> dict[str, Any]:
    """Return the arguments that give another `DataLoader` workers like those of `loader`."""
    options = {name: getattr(loader, name) for name in _WORKER_OPTIONS} | changes
    if not options["num_workers"]:  # torch refuses the others
        return {"pin_memory": options["pin_memory"]}
    return options


def start_iterator(loader: Iterable[Any], dataset: Any = None) -> Iterator[Any]:
    """Return `iter(loader)`. Its workers ignore stop signals, so the run can still be saved.

    Args:
        dataset: the user's, if the loader's own wraps it. `get_worker_info` gives this one.
    """
    if not isinstance(loader, DataLoader):
        return iter(loader)
    user_init, user_collate = loader.worker_init_fn, loader.collate_fn
    if loader.pin_memory and torch.cuda.is_available() and is_standard(loader):
        loader.collate_fn = functools.partial(_collate_for_pinning, user_collate)
    if loader.num_workers:
        loader.worker_init_fn = _WorkerInit(os.getpid(), user_init, dataset)
        loader.collate_fn = functools.partial(_collate_and_pickle, loader.collate_fn)
    try:
        # The workers inherit the mask.
        with stop_signals_blocked() if loader.num_workers else nullcontext():
            return iter(loader)
    finally:
        loader.worker_init_fn, loader.collate_fn = user_init, user_collate


def _collate_for_pinning(collate: Callable[[Any], Any], samples: Any) -> "_Unpinned":
    return _Unpinned(collate(samples))


@dataclass
class _Unpinned:
    """torch calls `pin_memory` in place of its own walk, which rebuilds containers wrongly."""

    batch: Any

    def pin_memory(self) -> Any:
        def pins_itself(item: Any) -> bool:
            return hasattr(type(item), "pin_memory")

        def pin_object(item: Any) -> Any:
            return item.pin_memory() if pins_itself(item) else item

        return map_tensors(pinned, self.batch, pin_object, is_opaque=pins_itself)


def _collate_and_pickle(collate: Callable[[Any], Any], samples: Any) -> Any:
    """Pickle the batch where torch passes an error on to the rank.

    The worker's queue would do it in a thread that drops the batch on an error, such as a full
    `/dev/shm`, and the rank would wait for ever.
    """
    batch = collate(samples)
    return _Pickled(bytes(ForkingPickler.dumps(batch))) if get_worker_info() else batch


@dataclass
class _Pickled:
    """Unpickles as the object that `data` holds."""

    data: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self.data, os.getpid())


def _receive(data: bytes, worker_pid: int) -> Any:
    """Tensors are fetched over the worker's socket, which closes before torch sees it has died."""
    try:
        return pickle.loads(data)
    except (ConnectionError, EOFError) as error:
        raise RuntimeError(
            f"DataLoader worker (pid {worker_pid}) closed its connection while it sent a batch. "
            "It has probably been killed, as happens when memory runs out."
        ) from error


def _name_failed_samples(dataset: Any) -> None:
    """Wrap the method that torch fetches a batch with, since only a traceback's text is sent."""
    fetch = getattr(dataset, "__getitems__", None)

    def fetch_and_name(indices: list[Any]) -> Any:
        try:
            return fetch(indices) if fetch else [dataset[index] for index in indices]
        except Exception as error:
            note_sample_in_traceback(error)
            raise

    with suppress(TypeError):  # a built-in type, such as a list
        vars(dataset)["__getitems__"] = fetch_and_name


@dataclass
class _WorkerInit:
    rank_pid: int
    user_init: Callable[[int], None] | None
    dataset: Any

    def __call__(self, worker_id: int) -> None:
        _protect_worker(self.rank_pid)
        worker: Any = get_worker_info()
        if self.dataset is not None:
            object.__setattr__(worker, "dataset", self.dataset)  # it is frozen
        if self.user_init:
            self.user_init(worker_id)
        _name_failed_samples(worker.dataset)


def _protect_worker(rank_pid: int) -> None:
    if any(thread.name == _THREAD_NAME for thread in threading.enumerate()):
        return
    sys.excepthook = _ignore_lost_connection
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(None, _exit_with_rank, _THREAD_NAME, [rank_pid], daemon=True).start()
    else:  # macOS cannot tell who sent a signal, and the loader needs SIGTERM to end a worker
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _protect_if_worker() -> None:
    """Protect the forked workers of a loader that `start_iterator` cannot see, as in a wrapper."""
    if stop_signals.handling_pid == os.getppid():
        callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        if DataLoader.__module__ in callers:
            _protect_worker(os.getppid())


os.register_at_fork(after_in_child=_protect_if_worker)


def _exit_with_rank(rank_pid: int) -> None:
    """Exit when the rank sends SIGTERM or has ended. Ignore signals from other processes."""
    while _is_running(rank_pid):
        received = signal.sigtimedwait(STOP_SIGNALS, 0.2)
        if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, rank_pid):
            break
    os._exit(0)


def _ignore_lost_connection(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """Print no traceback if the rank is killed while it reads a batch. The launcher reports it."""
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(kind, error, trace)


def _is_running(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
