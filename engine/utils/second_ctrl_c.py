"""Quitting at a second Ctrl-C while the main thread is in native code, where no handler runs."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

# A child that is just being forked still reports to our pipe, so one press can show up twice.
_SAME_PRESS_SECONDS = 0.2
_END = 0  # no signal has this number

_listening = threading.Event()


@contextmanager
def second_ctrl_c_quits() -> Iterator[None]:
    """Within the block, a thread counts Ctrl-Cs as they come. Only the main thread may enter."""
    with ExitStack() as undo:
        reader, writer = os.pipe()
        undo.callback(os.close, reader)
        undo.callback(os.close, writer)
        os.set_blocking(writer, False)
        previous = signal.set_wakeup_fd(writer)
        thread = threading.Thread(
            target=_count, args=(reader, previous), name="ctrl-c", daemon=True
        )
        thread.start()
        _listening.set()
        try:
            yield
        finally:
            _listening.clear()
            signal.set_wakeup_fd(previous)
            os.write(writer, bytes([_END]))
            thread.join()


def _count(reader: int, previous: int) -> None:
    """Read the signals' numbers, and pass them on to an event loop that listened before us."""
    first = None
    while (number := os.read(reader, 1)[0]) != _END:
        with suppress(OSError):  # also when there is no such loop
            os.write(previous, bytes([number]))
        if number == signal.SIGINT:
            first = first or time.monotonic()
            if time.monotonic() - first > _SAME_PRESS_SECONDS:
                os._exit(128 + number)


def _leave_the_pipe_to_the_parent() -> None:
    if _listening.is_set():
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_leave_the_pipe_to_the_parent)
