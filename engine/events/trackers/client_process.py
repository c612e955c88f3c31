"""Runs a tracker's client in a subprocess, and sends it metrics without blocking.

A thread would not do. A client that hangs must be killed and replaced, and it would compete with
training for the GIL: MLflow 3.18 on SQLite takes about 8 s of CPU to start and 9 ms per write.
"""

import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import IO, Any

from engine.utils import report_progress

from . import client

logger = logging.getLogger(__name__)

Message = tuple[str, Any]
FIRST_RETRY_SECONDS = 30.0
LONGEST_RETRY_SECONDS = 900.0
MAX_QUEUED = 1000
# Telemetry is off, unless the user has set these variables.
_ENVIRONMENT = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class ClientProcess:
    """Keeps `client.py` running, and writes to it from a thread.

    Args:
        name: the tracker's name, for the log.
        first_message: returns the tracker to open, and its arguments.
        history: returns the text of `metrics.json`, from which a client catches up.
        resumed: whether the first client must catch up too.
    """

    def __init__(
        self,
        name: str,
        first_message: Callable[[], Message],
        history: Callable[[], str],
        resumed: bool,
    ) -> None:
        self._name = name
        self._first_message = first_message
        self._history = history
        self._resumed = resumed
        self._queue: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._exit_code = 0
        self._timed_out = False
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._supervise, name=name, daemon=True)
        self._thread.start()

    def send(self, rows: client.Rows) -> None:
        """Queue `rows`. A client that is `MAX_QUEUED` writes behind is killed and replaced."""
        if self._queue.qsize() >= MAX_QUEUED:
            self._kill()
            self._queue = queue.SimpleQueue()  # the next client catches up on these
        self._queue.put(("rows", rows))

    def close(self, exit_code: int, timeout: float) -> None:
        """Give the client `timeout` seconds to send what is left and end the tracker's run."""
        self._exit_code = exit_code
        self._closing.set()
        deadline = time.monotonic() + timeout
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.1)
            report_progress()
        if self._thread.is_alive():
            self._timed_out = True
            self._kill()
            self._thread.join(1)
            logger.warning(
                f"{self._name} did not finish within {timeout:g} s, and may lack some metrics. "
                "metrics.json has all of them, and a resume sends the rest."
            )

    def _kill(self) -> None:
        if self._process is not None:
            self._process.kill()

    def _supervise(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while not self._timed_out:
            try:
                failure = self._run_client()
            except Exception as error:
                failure = f"{type(error).__name__}: {error}"
            if failure is None or self._timed_out:
                return
            if self._closing.is_set():
                logger.warning("%s failed, and may lack some metrics. %s", self._name, failure)
                return
            logger.warning("%s failed; trying again in %g s. %s", self._name, pause, failure)
            self._closing.wait(pause)
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)

    def _run_client(self) -> str | None:
        """Run the client until it exits. Returns the error message, or None on success."""
        initial = [self._first_message(), ("history", self._history() if self._resumed else "")]
        self._resumed = True
        self._process = process = subprocess.Popen(
            [sys.executable, client.__file__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_ENVIRONMENT | dict(os.environ),
        )
        assert process.stdin and process.stdout
        output: deque[str] = deque(maxlen=100)
        reader = threading.Thread(target=_read_output, args=(process.stdout, output), daemon=True)
        reader.start()
        with suppress(BrokenPipeError), process.stdin as pipe:
            for message in self._messages(initial, process):
                pickle.dump(message, pipe)
                pipe.flush()
        code = process.wait()
        reader.join(1)
        if code <= 0:
            return "Its client hung or was killed." if code else None
        logger.debug("\n".join(output), extra={"file_only": True})
        return output[-1] if output else f"Its client exited with code {code}."

    def _messages(
        self, initial: list[Message], process: "subprocess.Popen[bytes]"
    ) -> Iterator[Message]:
        while initial:
            yield initial.pop(0)  # the history may be large, and is not kept
        while process.poll() is None:
            closing = self._closing.is_set()
            try:
                yield self._queue.get(block=not closing, timeout=0.2)
            except queue.Empty:
                if closing:
                    yield "finish", self._exit_code
                    return


def _read_output(pipe: IO[bytes], output: deque[str]) -> None:
    """Log the location of the tracker's run, and keep the last other lines in `output`."""
    with pipe:
        for line in (raw.decode(errors="replace").rstrip() for raw in pipe):
            if line.startswith(client.LOCATION_PREFIX):
                logger.info("%s", line)
            elif line:
                output.append(line)
