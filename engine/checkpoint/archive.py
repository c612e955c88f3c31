"""The checkpoint file: `torch.save`'s zip archive, with a checksum in the archive's comment."""

import os
import re
import zlib
from collections.abc import Callable
from typing import IO, Any

import torch

from engine.utils import InputError, atomic_write, report_progress
from engine.utils.file_io import report_write_errors

FORMAT_VERSION = 1
_COMMENT = re.compile(rb"hookline crc32 ([0-9a-f]{8})")
_COMMENT_SIZE = len("hookline crc32 ") + 8
_COMMENT_LENGTH_SIZE = 2  # a zip archive ends with its comment's length, then the comment
_CHUNK = 8 * 2**20


class DamagedError(InputError):
    """A checkpoint is corrupt or incomplete."""


class _ChecksumWriter:
    """Writes and checksums all but the last two bytes, which `write_comment` replaces."""

    def __init__(self, file: IO[bytes], after_write: Callable[[], None]) -> None:
        self.failure: OSError | None = None  # torch.save replaces it with its own error
        self._file, self._after_write = file, after_write
        self._checksum = 0
        self._tail = b""

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if len(view) < _COMMENT_LENGTH_SIZE:
            view, self._tail = memoryview(self._tail + view.tobytes()), b""
        self._write_through(memoryview(self._tail))
        self._write_through(view[:-_COMMENT_LENGTH_SIZE])
        self._tail = view[-_COMMENT_LENGTH_SIZE:].tobytes()
        self._after_write()
        return len(data)

    def flush(self) -> None:
        pass

    def write_comment(self) -> None:
        self._write_through(memoryview(_COMMENT_SIZE.to_bytes(_COMMENT_LENGTH_SIZE, "little")))
        self._file.write(b"hookline crc32 %08x" % self._checksum)

    def _write_through(self, data: memoryview) -> None:
        for start in range(0, 0 if self.failure else len(data), _CHUNK):
            chunk = data[start : start + _CHUNK]
            self._checksum = zlib.crc32(chunk, self._checksum)
            try:
                self._file.write(chunk)
            except OSError as error:
                self.failure = error
                return
            report_progress()


def write_archive(
    content: dict[str, Any], path: str, after_write: Callable[[], None] = lambda: None
) -> None:
    """Write `content` to `path` atomically, and call `after_write` after each tensor or header."""
    with report_write_errors(path), atomic_write(path) as file:
        stream: Any = _ChecksumWriter(file, after_write)
        torch.save(content, stream)
        if stream.failure:
            raise stream.failure
        stream.write_comment()


def read_checksum(path: str) -> int | None:
    """Return the checksum stored in the file, or None if Hookline did not write the file."""
    with open(path, "rb") as file:
        file.seek(max(os.path.getsize(path) - _COMMENT_SIZE, 0))
        comment = _COMMENT.fullmatch(file.read())
    return int(comment[1], 16) if comment else None


def verify_checksum(path: str, shown_as: str) -> bool:
    """Return whether the file has a checksum. Raise `DamagedError` if it does not match."""
    stored = read_checksum(path) if os.path.isfile(path) else None
    if stored is None:
        return False
    checksum, left = 0, os.path.getsize(path) - _COMMENT_SIZE
    with open(path, "rb") as file:
        while chunk := file.read(min(_CHUNK, left)):
            checksum, left = zlib.crc32(chunk, checksum), left - len(chunk)
    if checksum != stored:
        raise DamagedError(f"{shown_as} is damaged: its checksum is wrong.")
    return True
