"""Runs a function on ranks of its own, so that a crash or a hang does not end the search."""

import math
import os
import signal
import tempfile
import textwrap
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from typing import Any

import torch.distributed as dist

from engine import comm
from engine.launcher import DEFAULT_TIMEOUT
from engine.launcher.failure import JobFailure
from engine.launcher.output import Output
from engine.launcher.placement import Placement
from engine.launcher.processes import RankStarter, start_fork_server
from engine.launcher.rank import Job, RankPlace, run_rank
from engine.launcher.rendezvous import StoreAddress
from engine.launcher.watchdog import Timeouts
from engine.memory.out_of_memory import allocator_error
from engine.utils import InputError
from engine.utils.errors import RunError

from .time_limit import TimeLimit

REFUSED, CRASHED, HUNG, OUT_OF_MEMORY = "refused", "crashed", "hung", "out of memory"
_POLL_SECONDS = 0.2


@dataclass
class Failure(Exception):
    """Why settings are of no use.

    Attributes:
        outcome: a word or two for the table.
        cause: one line.
        report: all that a job would have printed about it.
    """

    outcome: str
    cause: str = ""
    report: str = ""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        """Describe an exception of this rank."""
        report = JobFailure.from_exception(error, comm.get_rank()).message.removeprefix("error: ")
        if isinstance(error, InputError):
            return cls(REFUSED, " ".join(str(error).split()), report)
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        return cls(OUT_OF_MEMORY if allocator_error(error) else CRASHED, cause, report)

    def of_starting_config(self) -> Exception:
        """Return the error with which the search ends if the user's own config fails so."""
        if self.outcome == REFUSED:
            return InputError(self.report)
        return RunError(f"The starting config {self.outcome}. {self.report or self.cause}")

    def __reduce__(self) -> tuple[Any, ...]:
        return Failure, (self.outcome, self.cause, self.report)


@dataclass(frozen=True)
class Channel:
    """A rank's end of the connection to the search, and a folder that is removed after the job."""

    connection: Connection
    folder: str

    def receive(self) -> Any:
        """Sleep until the next request."""
        return self.connection.recv()

    def reply(self, value: Any) -> None:
        """Send rank 0's `value`."""
        if comm.is_main_process():
            self.connection.send(value)


class IsolatedJob:
    """Runs `main(channel, *args)` on each rank of `placement`, without output, until `stop`."""

    def __init__(
        self, placement: Placement, limit: TimeLimit, main: Callable[..., None], *args: Any
    ) -> None:
        self._limit = limit
        self._folder = tempfile.TemporaryDirectory(prefix="hookline-", ignore_cleanup_errors=True)
        self._connections: list[Connection] = []
        self._processes: list[Any] = []
        start_fork_server()
        with open(os.devnull, "w") as nowhere:
            outputs = [Output(name, nowhere.fileno(), "utf-8") for name in ("stdout", "stderr")]
            starter, ranks = RankStarter(False, outputs), placement.ranks
            for rank in range(ranks):
                ours, theirs = Pipe()
                channel = Channel(theirs, self._folder.name)
                job = Job(_report_failure, (main, channel, args), DEFAULT_TIMEOUT, Timeouts())
                variables = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
                arguments = job, placement, rank, self._folder.name
                self._processes.append(starter.start(_rank_main, arguments, variables))
                self._connections.append(ours)
                theirs.close()

    @property
    def is_running(self) -> bool:
        return bool(self._processes)

    def ask(self, request: Any, timeout: float = math.inf, is_short: bool = False) -> Any:
        """Send `request` to every rank, and return what `receive` does."""
        for connection in self._connections:
            with suppress(ConnectionError):  # `receive` finds out how the rank has ended
                connection.send(request)
        return self.receive(timeout, is_short)

    def receive(self, timeout: float = math.inf, is_short: bool = False) -> Any:
        """Return the next reply. If there is none, stop the job and raise `Failure`.

        Args:
            is_short: the wait may reach into the time limit's reserve.
        """
        try:
            return self._next_reply(timeout, is_short)
        except BaseException:
            self.stop()
            raise

    def _next_reply(self, timeout: float, is_short: bool) -> Any:
        deadline = time.monotonic() + timeout
        while not (ready := wait(self._connections, _POLL_SECONDS)):
            self._require_alive()  # a loader's workers keep a dead rank's connection open
            self._limit.check(with_reserve=is_short)
            if time.monotonic() > deadline:
                raise Failure(HUNG, f"It was stopped after {timeout:.0f} s.")
        try:
            reply = next(each for each in self._connections if each in ready).recv()
        except (EOFError, ConnectionError):
            reply = Failure(CRASHED, "A rank closed its connection.")
        if isinstance(reply, Failure):
            # A rank that has died is the cause of the others' errors.
            wait([process.sentinel for process in self._processes], _POLL_SECONDS)
            self._require_alive()
            raise reply
        return reply

    def _require_alive(self) -> None:
        for rank, process in enumerate(self._processes):
            if (code := process.exitcode) == -signal.SIGKILL:
                cause = f"Rank {rank} got SIGKILL, as when the machine runs out of memory."
                raise Failure(OUT_OF_MEMORY, cause)
            if code is not None:
                how = f"got {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
                raise Failure(CRASHED, f"Rank {rank} {how}.")

    def stop(self) -> None:
        """Kill the ranks and their children, and wait until their memory is free."""
        for process in self._processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()  # it may not have its group yet
        for process, connection in zip(self._processes, self._connections, strict=True):
            process.join()
            connection.close()
        self._processes, self._connections = [], []
        self._folder.cleanup()


def _rank_main(job: Job, placement: Placement, rank: int, folder: str) -> int:
    os.setsid()  # with its loader's workers and its compilers, it is then one process group
    store = dist.FileStore(os.path.join(folder, "store"))
    code, _ = run_rank(
        job, placement, store, RankPlace(rank, placement.ranks, rank, StoreAddress())
    )
    return code


def _report_failure(main: Callable[..., None], channel: Channel, args: tuple[Any, ...]) -> None:
    try:
        main(channel, *args)
    except BaseException as error:
        channel.connection.send(Failure.of(error))
    while True:  # an exit would make the other ranks fail too
        channel.receive()
