"""Keeps a closed or full console from ending a job, and the secrets of URLs off the console."""

import atexit
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO

from .errors import tolerate_errors
from .urls import redact_urls


class _TolerantStream:
    """Wraps a text stream. Each write is attempted, because a full disk may get space again."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with tolerate_errors("Cannot write to the console"):
            self._stream.write(redact_urls(text))
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        with tolerate_errors("Cannot write to the console"):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _tolerant(stream: Any) -> Any:
    is_safe = stream is None or isinstance(stream, _TolerantStream)
    return stream if is_safe else _TolerantStream(stream)


def unwrap_stream(stream: Any) -> Any:
    """Return the stream that `stream` was before `tolerant_console`."""
    return stream._stream if isinstance(stream, _TolerantStream) else stream


def is_interactive() -> bool:
    """Return whether this process is a notebook's kernel or another interactive interpreter."""
    return hasattr(sys, "ps1")


def _wrap_streams() -> None:
    sys.stdout, sys.stderr = _tolerant(sys.stdout), _tolerant(sys.stderr)


class _ExceptHook:
    """Shows an uncaught exception through the wrapped streams."""

    def __init__(self) -> None:
        self._previous = sys.excepthook

    def __call__(self, *exception: Any) -> None:
        with redirect_stderr(_tolerant(sys.stderr)):
            self._previous(*exception)


@contextmanager
def tolerant_console() -> Iterator[None]:
    """In the block, writes to `sys.stdout` and `sys.stderr` never raise `OSError`.

    URLs are redacted in them, and in the traceback of an exception that leaves the block. The
    block may be nested, and this also works as a decorator.
    """
    # Text stays in a stream's buffer after a failed write. Python flushes it once more at exit,
    # and would then replace the exit code with 120.
    atexit.unregister(_wrap_streams)
    atexit.register(_wrap_streams)
    try:
        with redirect_stdout(_tolerant(sys.stdout)), redirect_stderr(_tolerant(sys.stderr)):
            yield
    except Exception:
        if not isinstance(sys.excepthook, _ExceptHook):
            sys.excepthook = _ExceptHook()
        raise
