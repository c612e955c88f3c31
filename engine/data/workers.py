"""Loader workers that survive a signal to the whole job, but never outlive their rank."""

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
    """`iter(loader)`, with a `DataLoader`'s workers shielded so that the run can still be saved."""
    if not isinstance(loader, DataLoader) or not loader.num_workers:
        return iter(loader)
    own_init = loader.worker_init_fn
    loader.worker_init_fn = _Shield(os.getpid(), own_init)
    try:
        with stop_signals_blocked():  # the workers inherit the mask
            return iter(loader)
    finally:
        loader.worker_init_fn = own_init


@dataclass
class _Shield:
    rank_pid: int
    own_init: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        sys.excepthook = _unless_the_rank_is_gone
        if hasattr(signal, "sigtimedwait"):
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            threading.Thread(target=self._follow_rank, daemon=True).start()
        else:  # macOS cannot tell who sent a signal, and the loader needs SIGTERM to end a worker
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        if self.own_init:
            self.own_init(worker_id)

    def _follow_rank(self) -> None:
        """End this worker when its rank says so or is gone, and on no one else's word."""
        while _exists(self.rank_pid):
            received = signal.sigtimedwait(STOP_SIGNALS, 0.2)
            if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, self.rank_pid):
                break
        os._exit(0)


def _unless_the_rank_is_gone(kind: type[BaseException], error: BaseException, trace: Any) -> None:
    """A rank that is killed while it takes a batch is the launcher's to report, and only once."""
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(kind, error, trace)


def _exists(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
