"""Loader workers that ignore a signal to the whole job, and exit when their rank does."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from engine.utils.signals import STOP_SIGNALS, stop_signals_blocked


def start_iterator(loader: Iterable[Any]) -> Iterator[Any]:
    """Return `iter(loader)`. Its workers ignore stop signals, so the run can still be saved."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return iter(loader)
    user_init = loader.worker_init_fn
    loader.worker_init_fn = _WorkerInit(os.getpid(), user_init)
    try:
        with stop_signals_blocked():  # the workers inherit the mask
            return iter(loader)
    finally:
        loader.worker_init_fn = user_init


@dataclass
class _WorkerInit:
    rank_pid: int
    user_init: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        sys.excepthook = _ignore_lost_connection
        if hasattr(signal, "sigtimedwait"):
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            threading.Thread(target=self._exit_with_rank, daemon=True).start()
        else:  # macOS cannot tell who sent a signal, and the loader needs SIGTERM to end a worker
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        if self.user_init:
            self.user_init(worker_id)

    def _exit_with_rank(self) -> None:
        """Exit when the rank sends SIGTERM or has ended. Ignore signals from other processes."""
        while _is_running(self.rank_pid):
            received = signal.sigtimedwait(STOP_SIGNALS, 0.2)
            if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, self.rank_pid):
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
