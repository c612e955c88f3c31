"""Handing metrics to a tracker's client without ever waiting for it.

The client gets a process of its own because in the trainer's it would compete for the
interpreter, draw from the global random generator, and hang the exit when its server is down.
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
MAX_WAITING = 1000
# Neither client needs to tell its makers about the job; a user's own setting still wins.
_ENVIRONMENT = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class Relay:
    """Keeps `client.py` running, and feeds it from a thread.

    Args:
        name: the tracker's, for the log.
        opening: which tracker the client is to open, and with what arguments.
        history: gives the text of `metrics.json`, from which a client catches up.
        behind: whether even the first client may have some catching up to do.
    """

    def __init__(
        self, name: str, opening: Message, history: Callable[[], str], behind: bool
    ) -> None:
        self._name = name
        self._opening = opening
        self._history = history
        self._behind = behind
        self._waiting: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._closing = threading.Event()
        self._exit_code = 0
        self._given_up = False
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._supervise, name=name, daemon=True)
        self._thread.start()

    def send(self, rows: client.Rows) -> None:
        """Queue `rows`. A client that has fallen far behind is taken to hang, and is replaced."""
        if self._waiting.qsize() >= MAX_WAITING:
            self._kill()
            self._waiting = queue.SimpleQueue()  # the next client catches up on these
        self._waiting.put(("rows", rows))

    def close(self, exit_code: int, timeout: float) -> None:
        """Give the client `timeout` seconds to send what is left and end the tracker's run."""
        self._exit_code = exit_code
        self._closing.set()
        deadline = time.monotonic() + timeout
        while self._thread.is_alive() and time.monotonic() < deadline:
            self._thread.join(0.1)
            report_progress()
        if self._thread.is_alive():
            self._given_up = True
            self._kill()
            self._thread.join(1)
            logger.warning(
                "%s did not finish within %g s, and may lack some metrics. metrics.json has all "
                "of them, and a resume sends the rest.",
                self._name,
                timeout,
            )

    def _kill(self) -> None:
        if self._process is not None:
            self._process.kill()

    def _supervise(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while not self._given_up:
            try:
                fault = self._run_client()
            except Exception as error:
                fault = f"{type(error).__name__}: {error}"
            if fault is None or self._given_up:
                return
            if self._closing.is_set():
                logger.warning("%s failed, and may lack some metrics. %s", self._name, fault)
                return
            logger.warning("%s failed; trying again in %g s. %s", self._name, pause, fault)
            self._closing.wait(pause)
            pause = min(2 * pause, LONGEST_RETRY_SECONDS)

    def _run_client(self) -> str | None:
        """Run the client to its end. Returns what went wrong, if anything did."""
        opening = [self._opening, ("history", self._history() if self._behind else "")]
        self._behind = True
        self._process = process = subprocess.Popen(
            [sys.executable, client.__file__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_ENVIRONMENT | dict(os.environ),
        )
        assert process.stdin and process.stdout
        output: deque[str] = deque(maxlen=100)
        listener = threading.Thread(target=_listen, args=(process.stdout, output), daemon=True)
        listener.start()
        with suppress(BrokenPipeError), process.stdin as pipe:
            for message in self._messages(opening, process):
                pickle.dump(message, pipe)
                pipe.flush()
        code = process.wait()
        listener.join(1)
        if code <= 0:
            return "Its client hung or was killed." if code else None
        logger.debug("\n".join(output), extra={"file_only": True})
        return output[-1] if output else f"Its client exited with code {code}."

    def _messages(
        self, opening: list[Message], process: "subprocess.Popen[bytes]"
    ) -> Iterator[Message]:
        while opening:
            yield opening.pop(0)  # the history may be large, and is not kept
        while process.poll() is None:
            closing = self._closing.is_set()
            try:
                yield self._waiting.get(block=not closing, timeout=0.2)
            except queue.Empty:
                if closing:
                    yield "finish", self._exit_code
                    return


def _listen(pipe: IO[bytes], output: deque[str]) -> None:
    """Log where the run is to be found, and keep the last other lines in `output`."""
    with pipe:
        for line in (raw.decode(errors="replace").rstrip() for raw in pipe):
            if line.startswith(client.ANNOUNCEMENT):
                logger.info("%s", line)
            elif line:
                output.append(line)
