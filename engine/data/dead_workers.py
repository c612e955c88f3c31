"""Postpones the error for a loader worker that has died, until data is loaded."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils.data._utils.signal_handling import _set_SIGCHLD_handler

from engine.utils.signals import stop_signals


class DeadWorkers:
    """torch raises that error from a signal handler, at any line, even within an update.

    Attributes:
        loading: the trainer is waiting for data, so the error is raised at once.
        raised: the latest error that was raised.
    """

    def __init__(self) -> None:
        self.loading = False
        self.raised: BaseException | None = None
        self._postponed: RuntimeError | None = None

    @contextmanager
    def postponed(self) -> Iterator[None]:
        """Postpone the error during the block, wherever stop signals are deferred too."""
        if threading.current_thread() != threading.main_thread():
            yield
            return
        _set_SIGCHLD_handler()  # torch does this only once, so no later loader replaces ours
        check: Any = signal.getsignal(signal.SIGCHLD)

        def handle(number: int, frame: object) -> None:
            try:
                if callable(check):
                    check(number, frame)
            except RuntimeError as error:
                self._postponed = error
                if self.loading or not stop_signals.are_deferred:
                    self.raise_if_any()

        signal.signal(signal.SIGCHLD, handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGCHLD, check)
            self._postponed = self.raised = None

    def raise_if_any(self) -> None:
        if self._postponed:
            self.raised, self._postponed = self._postponed, None
            raise self.raised
