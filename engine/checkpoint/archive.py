"""The checkpoint file: `torch.save`'s zip archive, with a checksum of all of it as its comment."""

import os
import re
import zlib
from typing import IO, Any

import torch

from engine.utils import InputError, atomic_write, report_progress
from engine.utils.file_io import writing

FORMAT_VERSION = 1
_SEAL = re.compile(rb"hookline crc32 ([0-9a-f]{8})")
_SEAL_SIZE = len("hookline crc32 ") + 8
_COMMENT_LENGTH_SIZE = 2  # a zip archive ends with its comment's length, then the comment
_CHUNK = 8 * 2**20


class DamagedError(InputError):
    """A checkpoint is not what was written."""


class _SealingStream:
    """Passes on all but the last two bytes, which `seal` replaces."""

    def __init__(self, file: IO[bytes]) -> None:
        self.failure: OSError | None = None  # torch.save hides it behind an error of its own
        self._file = file
        self._checksum = 0
        self._tail = b""

    def write(self, data: Any) -> int:
        view = memoryview(data)
        if len(view) < _COMMENT_LENGTH_SIZE:
            view, self._tail = memoryview(self._tail + view.tobytes()), b""
        self._pass_on(memoryview(self._tail))
        self._pass_on(view[:-_COMMENT_LENGTH_SIZE])
        self._tail = view[-_COMMENT_LENGTH_SIZE:].tobytes()
        return len(data)

    def flush(self) -> None:
        pass

    def seal(self) -> None:
        self._pass_on(memoryview(_SEAL_SIZE.to_bytes(_COMMENT_LENGTH_SIZE, "little")))
        self._file.write(b"hookline crc32 %08x" % self._checksum)

    def _pass_on(self, data: memoryview) -> None:
        for start in range(0, 0 if self.failure else len(data), _CHUNK):
            chunk = data[start : start + _CHUNK]
            self._checksum = zlib.crc32(chunk, self._checksum)
            try:
                self._file.write(chunk)
            except OSError as error:
                self.failure = error
                return
            report_progress()


def write_archive(content: dict[str, Any], path: str) -> None:
    """Write `content` to `path` atomically."""
    with writing(path), atomic_write(path) as file:
        stream: Any = _SealingStream(file)
        torch.save(content, stream)
        if stream.failure:
            raise stream.failure
        stream.seal()


def read_seal(path: str) -> int | None:
    """The checksum that the file claims to have; None if Hookline did not write it."""
    with open(path, "rb") as file:
        file.seek(max(os.path.getsize(path) - _SEAL_SIZE, 0))
        seal = _SEAL.fullmatch(file.read())
    return int(seal[1], 16) if seal else None


def verify_seal(path: str, shown_as: str) -> bool:
    """Whether the file has a checksum. One that does not fit raises `DamagedError`."""
    claimed = read_seal(path) if os.path.isfile(path) else None
    if claimed is None:
        return False
    checksum, left = 0, os.path.getsize(path) - _SEAL_SIZE
    with open(path, "rb") as file:
        while chunk := file.read(min(_CHUNK, left)):
            checksum, left = zlib.crc32(chunk, checksum), left - len(chunk)
    if checksum != claimed:
        raise DamagedError(f"{shown_as} is damaged: its checksum is wrong.")
    return True
