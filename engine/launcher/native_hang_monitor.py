"""The process that `native_hangs.py` starts. It is run by its path, and imports next to nothing.

Its standard input gets a line for each heartbeat: the id to signal, and the timeout or 0.
"""

import os
import select
import sys
import time

TICK_SECONDS = 0.5
_MARGIN_SECONDS = 5
_SIGKILL = 9


def _is_stopped(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat") as status:
            return status.read().rpartition(")")[2].split()[0] in "Tt"
    except OSError:
        return False


def _monitor(pid: int, rank: int, exit_signal: int) -> None:
    target, timeout = pid, 0.0
    silence = 0.0  # summed rather than read from a clock, so that a suspended job has not hung
    while not timeout or silence < timeout + _MARGIN_SECONDS:
        if select.select([0], [], [], TICK_SECONDS)[0]:
            if not (words := os.read(0, 2**20).split()):
                return
            target, timeout, silence = int(words[-2]), float(words[-1]), 0.0
        elif os.getppid() != pid:  # its loader workers may keep the pipe open
            return
        elif not _is_stopped(pid):
            silence += TICK_SECONDS
    try:
        sys.stderr.write(
            f"error: The job hangs: for {timeout:g} s (WATCHDOG.TIMEOUT), rank {rank} has been "
            "stuck in native code that holds Python's interpreter lock. Its threads are at\n"
        )
    finally:  # even if the console is closed
        _signal_and_wait(pid, target, exit_signal)
        _signal_and_wait(pid, pid, _SIGKILL)


def _signal_and_wait(pid: int, target: int, number: int) -> None:
    if os.getppid() == pid:
        os.kill(target, number)
    deadline = time.monotonic() + _MARGIN_SECONDS
    while os.getppid() == pid and time.monotonic() < deadline:
        time.sleep(0.05)


if __name__ == "__main__":
    _monitor(*map(int, sys.argv[1:]))
