"""The lock that keeps a second job out of a run folder."""

import errno
import fcntl
import os
import socket
import time
from contextlib import suppress

from engine.utils import InputError

_WAIT_SECONDS = 2  # a job that was just killed may not have exited yet


class FolderLock:
    """A POSIX lock, which the kernel drops when its process dies and which no child inherits."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path = os.path.join(folder, ".lock")
        self._descriptor: int | None = None

    def acquire(self) -> None:
        """Take the lock, unless this process has it. Raise `InputError` if another job does."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while not self._is_held():
            self._close()
            try:
                os.makedirs(self._folder, exist_ok=True)
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            except OSError as error:
                raise InputError(
                    f"Cannot write to OUTPUT_DIR {self._folder}: {error.strerror}."
                ) from None
            if not self._try_lock(self._descriptor):
                holder = os.read(self._descriptor, 200).decode(errors="replace")
                self._close()
                if time.monotonic() > deadline:
                    raise InputError(
                        f"Another job ({holder}) is running in {self._folder}. Stop it, or choose "
                        "another OUTPUT_DIR."
                    )
                time.sleep(0.1)

    def release(self) -> None:
        if self._is_held():
            os.unlink(self._path)
        self._close()

    def _try_lock(self, descriptor: int) -> bool:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means that the file system has no locks. Training goes ahead then.
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        return True

    def _is_held(self) -> bool:
        """A lock on a file that has been removed since has no effect."""
        try:
            return self._descriptor is not None and os.path.samestat(
                os.fstat(self._descriptor), os.stat(self._path)
            )
        except FileNotFoundError:
            return False

    def _close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
