"""Ends a process that hangs in native code while it holds the GIL, so that no thread can act.

This file runs as a small second process, which gets a heartbeat from a thread of the first. A timer
such as `faulthandler`'s would need no process, but it also expires while a job is suspended.
"""

import ctypes
import faulthandler
import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

_SIGNAL = signal.SIGVTALRM
_TICK_SECONDS = 0.5
_MARGIN_SECONDS = 5


class NativeHangMonitor(threading.Thread):
    """Starts the second process, and sends the heartbeat."""

    def __init__(self, rank: int) -> None:
        super().__init__(name="heartbeat", daemon=True)
        self._timeout = 0.0
        self._finished = threading.Event()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(rank)],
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
            while not self._finished.wait(_TICK_SECONDS):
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


def _is_stopped(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/stat") as status:
        return status.read().rpartition(")")[2].split()[0] in "Tt"
    return False


def _monitor(pid: int, rank: int) -> None:
    target, timeout = pid, 0.0
    silence = 0.0  # summed rather than read from a clock, so that a suspended job has not hung
    while not timeout or silence < timeout + _MARGIN_SECONDS:
        if select.select([0], [], [], _TICK_SECONDS)[0]:
            if not (words := os.read(0, 2**20).split()):
                return
            target, timeout, silence = int(words[-2]), float(words[-1]), 0.0
        elif os.getppid() != pid:  # its loader workers may keep the pipe open
            return
        elif not _is_stopped(pid):
            silence += _TICK_SECONDS
    with suppress(OSError):
        print(
            f"error: The job hangs: for {timeout:g} s (WATCHDOG.TIMEOUT), rank {rank} has been "
            "stuck in native code that holds Python's interpreter lock. Its threads are at",
            file=sys.stderr,
            flush=True,
        )
    for number in (_SIGNAL, signal.SIGKILL):
        if os.getppid() == pid:
            os.kill(target if number == _SIGNAL else pid, number)
        deadline = time.monotonic() + _MARGIN_SECONDS
        while os.getppid() == pid and time.monotonic() < deadline:
            time.sleep(0.05)


if __name__ == "__main__":
    _monitor(*map(int, sys.argv[1:]))
