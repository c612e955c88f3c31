"""Ends a process that hangs in native code while it holds the GIL, so that no thread can act.

A small second process gets a heartbeat from a thread of this one, and sends a signal if that stops.
A timer such as `faulthandler`'s would need no process, but it also expires during a suspension.
"""

import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

from . import native_hang_monitor as script

_SIGNAL = signal.SIGVTALRM


class NativeHangMonitor(threading.Thread):
    """Starts the second process, and sends the heartbeat."""

    def __init__(self, rank: int) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self._timeout = 0.0
        self._finished = threading.Event()
        arguments = os.getpid(), rank, int(_SIGNAL)
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", script.__file__, *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
        )
        assert self._process.stdin
        self._pipe = self._process.stdin
        os.set_blocking(self._pipe.fileno(), False)

    def set_timeout(self, seconds: float) -> None:
        """Take effect at once, since the caller may not release the GIL again. 0 is no limit."""
        self._timeout = seconds
        self._send()

    def _send(self) -> None:
        target = self.native_id if sys.platform == "linux" else os.getpid()
        with suppress(OSError):
            os.write(self._pipe.fileno(), f"{target} {self._timeout}\n".encode())

    def run(self) -> None:
        # No handler in Python can run, and no function of libc exits with a fixed code. So the
        # signal ends this thread, and the destructor of a thread-local value is `_exit(1)`.
        libc, key = ctypes.CDLL(None), ctypes.c_ulong()
        libc.signal.restype = ctypes.c_void_p
        libc.pthread_key_create(ctypes.byref(key), libc["_exit"])
        libc.pthread_setspecific(key, ctypes.c_void_p(1))
        handler = libc.signal(_SIGNAL, libc.pthread_exit)
        faulthandler.register(_SIGNAL, file=2, chain=True)
        try:
            while not self._finished.wait(script.TICK_SECONDS):
                self._send()
        finally:
            libc.pthread_key_delete(key)
            faulthandler.unregister(_SIGNAL)
            libc.signal(_SIGNAL, ctypes.c_void_p(handler))

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._finished.set()
        self.join()
        self._pipe.close()
