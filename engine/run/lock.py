"""The lock that keeps a second job out of a run folder."""

import errno
import fcntl
import logging
import os
import re
import socket
import time
from contextlib import suppress

import psutil

from engine.utils import InputError, report_progress

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 2.0  # a job that was just killed may not have exited yet
_LEASE_SECONDS = 120.0  # an NFS server keeps a lost client's locks for its lease time, about 90 s


class FolderLock:
    """A POSIX lock, which the kernel drops when its process dies and which no child inherits."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._path = os.path.join(folder, ".lock")
        self._descriptor: int | None = None

    def acquire(self) -> None:
        """Take the lock, unless this process has it. Raise `InputError` if another job does.

        A holder that cannot be seen to be running is waited for, until NFS would have noticed.
        """
        start, announced = time.monotonic(), False
        while (holder := self._take()) is not None:
            waited = time.monotonic() - start
            if waited > _EXIT_SECONDS and self._is_running(holder):
                raise InputError(
                    f"Another job ({holder}) is running in {self._folder}. Stop it, or choose "
                    "another OUTPUT_DIR."
                )
            if waited > _LEASE_SECONDS:
                raise InputError(
                    f"Another job ({holder}) still holds the lock on {self._folder}. Stop it, or "
                    f"choose another OUTPUT_DIR. If that job has ended, delete {self._path}."
                )
            if waited > _EXIT_SECONDS and not announced:
                announced = True
                logger.warning(
                    "Waiting up to %d s for the lock on %s, which %s holds. On NFS, a job's lock "
                    "can outlast the job.",
                    *(_LEASE_SECONDS, self._folder, holder),
                )
            report_progress()
            time.sleep(0.1)

    def release(self) -> None:
        if self._is_held():
            with suppress(OSError):
                os.unlink(self._path)
        self._close()

    def _take(self) -> str | None:
        """Try to take the lock once. Return None if this process has it, or else its holder."""
        if self._is_held():
            return None
        self._close()
        holder = ""
        try:
            os.makedirs(self._folder, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            # The folder or the file may have been removed in between, perhaps by another machine.
            removed = error.errno == errno.ENOENT and error.filename == self._path
            if not removed and error.errno != errno.ESTALE:
                raise InputError(
                    f"Cannot write to OUTPUT_DIR {self._folder}: {error.strerror}."
                ) from None
        else:
            if self._try_lock(self._descriptor) and self._is_held():
                return None
            with suppress(OSError):
                holder = os.pread(self._descriptor, 200, 0).decode(errors="replace")
            self._close()
        return holder or "an unknown process"

    def _try_lock(self, descriptor: int) -> bool:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Any other error means that the file system has no locks. Training goes ahead then.
            return error.errno not in (errno.EACCES, errno.EAGAIN, errno.ESTALE)
        with suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())
        return True

    def _is_running(self, holder: str) -> bool:
        """Return whether `holder` is a live process of this machine."""
        found = re.fullmatch(r"process (\d{1,9}) on (.*)", holder)
        if not found or found[2] != socket.gethostname():
            return False
        try:
            # After a reboot or in a new container, another process may have the holder's id.
            files = psutil.Process(int(found[1])).open_files()
        except psutil.AccessDenied:
            return True
        except (psutil.NoSuchProcess, OSError):
            return False
        return os.path.realpath(self._path) in (file.path for file in files)

    def _is_held(self) -> bool:
        """A lock on a file that has been removed since has no effect."""
        try:
            return self._descriptor is not None and os.path.samestat(
                os.fstat(self._descriptor), os.stat(self._path)
            )
        except OSError:  # NFS reports a removed file as ESTALE
            return False

    def _close(self) -> None:
        if self._descriptor is not None:
            with suppress(OSError):
                os.close(self._descriptor)
            self._descriptor = None
