"""A text file that grows line by line, also on storage that cannot append."""

import math
import os
import time
from typing import IO

from .file_io import PathManager, is_remote, write_text


class GrowingFile:
    """Appends to `path`, which is opened at the first write.

    A remote file is uploaded whole each time, so that happens at most once in `upload_period`
    seconds, and on `close`.
    """

    def __init__(self, path: str, upload_period: float = 30.0) -> None:
        self.path = os.fspath(path)
        self._upload_period = upload_period
        self._uploaded_at = -math.inf
        self._file: IO[bytes] | None = None
        self._waiting: list[str] = []

    def write(self, text: str) -> None:
        if is_remote(self.path):
            self._waiting.append(text)
            if time.monotonic() - self._uploaded_at >= self._upload_period:
                self.flush()
            return
        if self._file is None:
            PathManager.mkdirs(os.path.dirname(os.path.abspath(self.path)))
            self._file = PathManager.open(self.path, "ab", buffering=0)
        self._file.write(text.encode(errors="backslashreplace"))

    def flush(self) -> None:
        """Upload what a remote file still lacks. A local file never lacks anything."""
        if self._waiting:
            self._uploaded_at = time.monotonic()
            write_text(self.path, self.read() + "".join(self._waiting))
            self._waiting.clear()

    def read(self) -> str:
        """What has reached the file so far."""
        if not PathManager.isfile(self.path):
            return ""
        with PathManager.open(self.path, "rb") as file:
            return file.read().decode(errors="replace")

    def close(self) -> None:
        self.flush()
        if self._file is not None:
            self._file.close()
            self._file = None
