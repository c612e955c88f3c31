"""Connects the ranks to the caller's `sys.stdout` and `sys.stderr`, which may be a notebook's.

A rank would otherwise write to the files that the fork server had when it was started.
"""

import codecs
import contextvars
import io
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.reduction import DupFd
from typing import Any

from engine.utils.console import unwrap_stream

_CHUNK = 2**20  # more than a pipe holds


@dataclass
class Output:
    """The descriptor that a rank uses in place of `sys.stdout` or `sys.stderr`."""

    name: str
    descriptor: int
    encoding: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self.name, DupFd(self.descriptor), self.encoding)

    def connect(self) -> None:
        """Call this in the rank."""
        stream = getattr(sys, self.name)
        os.dup2(self.descriptor, stream.fileno())
        os.close(self.descriptor)
        # A new object, because the old one remembers whether its file could seek.
        stream = open(stream.fileno(), "w", 1, self.encoding, "backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, self.name, stream)


def _inherit(name: str, inherited: Any, encoding: str) -> Output:
    return Output(name, inherited.detach(), encoding)


@contextmanager
def caller_outputs() -> Iterator[list[Output]]:
    """Yield the ranks' outputs. When the block ends, all that they have written is shown."""
    with ExitStack() as stack:
        yield [stack.enter_context(_output(n)) for n in ("stdout", "stderr") if getattr(sys, n)]


@contextmanager
def _output(name: str) -> Iterator[Output]:
    stream = getattr(sys, name)
    stream.flush()
    if (descriptor := _descriptor_of(unwrap_stream(stream))) is not None:
        yield Output(name, descriptor, stream.encoding)
        return
    reader, writer = os.pipe()
    ended = threading.Event()
    # A Jupyter kernel finds the running cell in a context variable.
    arguments = (_relay, reader, stream, ended)
    thread = threading.Thread(None, contextvars.copy_context().run, name, arguments, daemon=True)
    thread.start()
    try:
        yield Output(name, writer, "utf-8")
    finally:
        ended.set()
        os.close(writer)
        thread.join()
        os.close(reader)


def _descriptor_of(stream: object) -> int | None:
    """A notebook's stream has a `fileno` too, which is that of the server's terminal."""
    with suppress(OSError):
        if isinstance(stream, io.TextIOWrapper):
            return stream.fileno()
    return None


def _relay(reader: int, stream: Any, ended: threading.Event) -> None:
    """The pipe may stay open after the job, in a process that a rank has left running."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    is_last = False
    while not is_last:
        is_last = ended.is_set()
        if wait([reader], 0 if is_last else 0.1):
            stream.write(decoder.decode(os.read(reader, _CHUNK)))
            stream.flush()
