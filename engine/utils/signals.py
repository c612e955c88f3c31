"""Handling the signals that ask a job to save and stop."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from .console import is_interactive

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)

# A child that is being forked still writes to the wake-up pipe, so one press can arrive twice.
_SAME_PRESS_SECONDS = 0.2
_END = 0  # no signal has this number


def handle_stop_signals(handler: Callable[[int, Any], None]) -> dict[int, Any]:
    """Install `handler`, and return the previous ones. Under `nohup`, SIGHUP stays ignored.

    It does nothing outside the main thread, where Python allows no handlers.
    """
    if threading.current_thread() != threading.main_thread():
        return {}
    return {
        number: signal.signal(number, handler)
        for number in STOP_SIGNALS
        if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)
    }


class Interrupted(SystemExit):
    """Raised for a stop signal. If it is not caught, the exit code is 128 plus the signal's number.

    Attributes:
        agreed: all ranks raise this after the same iteration, so collectives still work.
    """

    def __init__(self, signal_number: int, agreed: bool = False) -> None:
        super().__init__(128 + signal_number)
        self.signal = signal.Signals(signal_number)
        self.agreed = agreed


class _StopSignals:
    """Raises `Interrupted` when a stop signal arrives or, while `deferred`, only records it.

    Attributes:
        received: the number of the first signal, or 0.
        are_deferred: a signal is only recorded.
        handling_pid: the process that handles them, or 0. A forked child must not do so.
        supervised: a launcher forwards signals, so a repeated one is not a second Ctrl-C.
    """

    def __init__(self) -> None:
        self.received = 0
        self.supervised = False
        self.are_deferred = False
        self.handling_pid = 0
        os.register_at_fork(after_in_child=self._detach_wakeup_pipe)

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Handle the stop signals in the block, unless `launch` or an outer block already does.

        Python allows handlers only in the main thread.
        """
        in_main_thread = threading.current_thread() == threading.main_thread()
        if self.handling_pid == os.getpid() or not in_main_thread:
            yield
            return
        self.handling_pid, self.received = os.getpid(), 0
        previous = handle_stop_signals(self._on_signal)
        try:
            with nullcontext() if self.supervised or is_interactive() else _exit_on_second_ctrl_c():
                signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
                yield
        finally:
            self.handling_pid = self.received = 0
            for number, handler in previous.items():
                signal.signal(number, signal.SIG_IGN if self.supervised else handler)

    @contextmanager
    def deferred(self, deferred: bool = True) -> Iterator[None]:
        """Only record signals in the block. With False, raise for one at once, even if recorded."""
        before, self.are_deferred = self.are_deferred, deferred
        try:
            if self.received and not deferred:
                raise Interrupted(self.received)
            yield
        finally:
            self.are_deferred = before

    def _on_signal(self, number: int, _frame: object) -> None:
        if self.handling_pid != os.getpid():
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif not self.received:
            self.received = number
            if not self.are_deferred:
                raise Interrupted(number)
        elif number == self.received == signal.SIGINT and not self.supervised:
            if is_interactive():  # an exit would lose the notebook's variables
                raise KeyboardInterrupt
            os._exit(128 + number)

    def _detach_wakeup_pipe(self) -> None:
        if self.handling_pid and not self.supervised:
            signal.set_wakeup_fd(-1)


stop_signals = _StopSignals()  # global because a process has one handler for each signal


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Block the stop signals. Processes that are started in the block inherit that."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _exit_on_second_ctrl_c() -> Iterator[None]:
    """Count Ctrl-Cs in a thread, because no handler runs while the main one is in native code."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    previous = signal.set_wakeup_fd(writer)
    thread = threading.Thread(target=_count, args=(reader, previous), name="ctrl-c", daemon=True)
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.write(writer, bytes([_END]))
        thread.join()
        os.close(reader)
        os.close(writer)


def _count(reader: int, previous: int) -> None:
    first = None
    while (number := os.read(reader, 1)[0]) != _END:
        with suppress(OSError):  # forward it to an event loop's wake-up pipe, if there is one
            os.write(previous, bytes([number]))
        if number == signal.SIGINT:
            first = first or time.monotonic()
            if time.monotonic() - first > _SAME_PRESS_SECONDS:
                os._exit(128 + number)
