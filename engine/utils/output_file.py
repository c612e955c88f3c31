"""The files of logs and metrics, which never end a run or make it wait for an upload."""

import atexit
import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import IO

from .current_run import announce_write
from .errors import tolerate_errors
from .file_io import PathManager, is_remote, read_text, replacing

FLUSH_SECONDS = 30.0
MAX_PENDING = 50_000

_Change = str | Callable[[str], str]  # text to append, or a function of the whole text

# One object for each path, because two uploads of the same file would overwrite each other.
_files: "weakref.WeakValueDictionary[str, OutputFile]" = weakref.WeakValueDictionary()


class OutputFile:
    """A local or remote text file. A failure to write it is a warning, which is logged once.

    Changes to a local file are written at once. A remote file has to be uploaded whole, which a
    thread does at most every `FLUSH_SECONDS`. Up to `MAX_PENDING` changes that could not be written
    are kept for the next attempt.
    """

    @classmethod
    def at(cls, path: str) -> "OutputFile":
        """Return this process's object for `path`."""
        path = os.fspath(path) if is_remote(path) else os.path.abspath(path)
        return _files.setdefault(path, cls(path))

    def __init__(self, path: str) -> None:
        self.path = path
        self._is_remote = is_remote(path)
        self._pid = os.getpid()
        self._pending: deque[_Change] = deque()
        self._lock = threading.RLock()  # held while the file is read or written
        self._file: IO[bytes] | None = None
        self._timer: threading.Timer | None = None
        self._flushed_at = -math.inf

    def append(self, text: str) -> None:
        """Add `text` at the end, either whole or not at all."""
        if self._pid == os.getpid():
            self._submit(text)
        elif not self._is_remote:  # a forked worker's upload would overwrite its parent's
            OutputFile.at(self.path).append(text)

    def edit(self, function: Callable[[str], str]) -> None:
        """Replace the text atomically with `function(text)`. A missing file has the text `""`."""
        announce_write(self.path)
        self._submit(function)

    def read(self) -> str:
        """Return the text with the pending changes. Raises if the file cannot be read."""
        with self._lock:
            return _apply(list(self._pending), self._stored_text())

    def flush(self) -> None:
        """Write the pending changes now, in this thread."""
        if self._pid != os.getpid():
            return
        # A handler that the user has registered may raise anything.
        with tolerate_errors(f"Cannot write {self.path}", Exception), self._lock:
            while not self._is_remote and self._pending and isinstance(self._pending[0], str):
                self._append_locally(self._pending[0].encode(errors="backslashreplace"))
                self._pending.popleft()
            if self._pending:
                self._rewrite()
        self._flushed_at = time.monotonic()

    def close(self) -> None:
        """Make a last attempt to write the pending changes. A later change opens the file again."""
        if self._pid != os.getpid():
            return
        self.flush()
        with self._lock:
            self._pending.clear()
            self._close_descriptor()

    def _submit(self, change: _Change) -> None:
        if change and len(self._pending) < MAX_PENDING:
            self._pending.append(change)
        if not self._is_remote:
            self.flush()
        self._flush_later()

    def _flush_later(self) -> None:
        if self._pending and self._timer is None:
            delay = max(self._flushed_at + FLUSH_SECONDS - time.monotonic(), 0)
            self._timer = timer = threading.Timer(delay, self._on_timer)
            timer.daemon = True
            with suppress(RuntimeError):  # from Python 3.12 on, no thread can start at exit
                timer.start()

    def _on_timer(self) -> None:
        self.flush()
        self._timer = None
        self._flush_later()

    def _append_locally(self, data: bytes) -> None:
        if self._file is None or not _is_file_at(self._file, self.path):
            self._close_descriptor()
            PathManager.mkdirs(os.path.dirname(self.path))
            self._file = PathManager.open(self.path, "ab", buffering=0)
        written = 0
        try:
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            if written:  # a disk that fills up takes a part of the line
                self._file.truncate(self._file.tell() - written)
            raise

    def _rewrite(self) -> None:
        changes, stored = list(self._pending), self._stored_text()
        text = _apply(changes, stored)
        if stored or text:
            with replacing(self.path) as file:
                file.write(text.encode(errors="backslashreplace"))
        for _ in changes:
            self._pending.popleft()

    def _stored_text(self) -> str:
        return read_text(self.path, errors="replace") if PathManager.isfile(self.path) else ""

    def _close_descriptor(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):  # NFS repeats the error of a failed write
                file.close()

    __del__ = _close_descriptor


def _apply(changes: list[_Change], text: str) -> str:
    for change in changes:
        if isinstance(change, str):
            text += change
        else:
            text = change(text)
    return text


def _is_file_at(file: IO[bytes], path: str) -> bool:
    """Writes to a file that has been deleted succeed, and are lost."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.stat(path))
    except OSError:
        return False


def close_output_files() -> None:
    """Write what is pending in all files, and close them."""
    for file in list(_files.values()):
        file.close()


atexit.register(close_output_files)
os.register_at_fork(after_in_child=_files.clear)  # a lock may be held by a thread of the parent
