"""The signals that ask a job to save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from .second_ctrl_c import second_ctrl_c_quits

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Interrupted(SystemExit):
    """A stop signal ended the work. Uncaught, it exits with 128 plus the signal's number.

    Attributes:
        agreed: all ranks raise this at the same step boundary, so collectives still work.
    """

    def __init__(self, signal_number: int, agreed: bool = False) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)
        self.agreed = agreed


class _StopSignals:
    """Raises `Interrupted` when a stop signal comes, or keeps it for later while `deferred`.

    Attributes:
        received: the first signal's number; 0 if none has come.
        supervised: a launcher passes signals on, so a repeat is no second Ctrl-C.
    """

    def __init__(self) -> None:
        self.received = 0
        self.supervised = False
        self._deferred = False
        self._handling = 0  # the process that handles them; a forked child does not

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._handling != os.getpid():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not self.received:
            self.received = number
            if not self._deferred:
                raise Interrupted(number)
        elif number == self.received == signal.SIGINT and not self.supervised:
            os._exit(128 + number)

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Handle the stop signals within the block, where Python allows it."""
        if self._handling == os.getpid() or threading.current_thread() != threading.main_thread():
            yield
            return
        self._handling, self.received = os.getpid(), 0
        previous = {number: signal.signal(number, self._on_signal) for number in STOP_SIGNALS}
        try:
            with nullcontext() if self.supervised else second_ctrl_c_quits():
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
                yield
        finally:
            self._handling = self.received = 0
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_IGN if self.supervised else handler)

    @contextmanager
    def deferred(self, deferred: bool = True) -> Iterator[None]:
        """Only note a signal within the block; or, with False, act on one at once."""
        before, self._deferred = self._deferred, deferred
        try:
            if self.received and not deferred:
                raise Interrupted(self.received)
            yield
        finally:
            self._deferred = before


stop_signals = _StopSignals()


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Hold the stop signals back. Processes started in the block begin with them blocked."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
