"""Runs several training jobs in turns, so that changes in the machine's load affect all alike."""

import contextlib
import os
import select
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from engine.utils.errors import RunError

WARMUP_STEPS = 3
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class JobSpec:
    """Describes how to start a training job. Its ranks call `StepTimer.step` after each step.

    Attributes:
        commands: one for each process to start. Each also gets `--control-socket PATH`.
        baseline: the name of the job to compare with; by default the first one.
    """

    name: str
    ranks: int
    commands: Sequence[Sequence[str]]
    environment: dict[str, str] = field(default_factory=dict)
    baseline: str | None = None


@dataclass
class Timing:
    """The result of `time_interleaved` for one job.

    Attributes:
        weight_change: the norm of the last layer's change during the warm-up steps.
        seconds: the time of one step, in each round.
    """

    weight_change: float
    seconds: list[float] = field(default_factory=list)


class Job:
    """The processes of a `JobSpec`. They train only during `run_steps`, and block otherwise."""

    def __init__(self, spec: JobSpec, folder: Path) -> None:
        self.spec = spec
        self.weight_change = 0.0
        self._folder = folder
        self._processes: list[psutil.Popen] = []
        self._server = socket.socket(socket.AF_UNIX)
        self._ranks: list[Connection] = []

    def launch(self) -> None:
        """Start the processes, without waiting for them."""
        address = str(self._folder / "control")
        self._server.bind(address)
        self._server.listen(self.spec.ranks)
        with open(self._folder / "log", "wb") as log:
            for command in self.spec.commands:
                self._processes.append(
                    psutil.Popen(
                        [*command, "--control-socket", address],
                        cwd=self._folder,
                        env={**os.environ, **self.spec.environment},
                        stdout=log,
                        stderr=subprocess.STDOUT,
                    )
                )

    def run_first_step(self) -> None:
        """Wait until every rank has connected, then run one step."""
        while len(self._ranks) < self.spec.ranks:
            self._wait_for(self._server)
            self._ranks.append(Connection(self._server.accept()[0].detach()))
        self.run_steps(1)

    def run_steps(self, steps: int, while_waiting: Callable[[], None] = lambda: None) -> float:
        """Run `steps` steps, and return the slowest rank's seconds for one."""
        for rank in self._ranks:
            with contextlib.suppress(ConnectionError):  # a dead rank is reported below
                rank.send(steps)
        reports = []
        for rank in self._ranks:
            self._wait_for(rank, while_waiting)
            try:
                reports.append(rank.recv())
            except (EOFError, ConnectionError):
                time.sleep(1)  # for the traceback to reach the log
                raise self._failure() from None
        seconds, self.weight_change = max(reports)
        return seconds / steps

    def memory(self) -> int:
        """Return the total PSS of the launcher, the ranks and their workers, in bytes."""
        total = 0
        for process in self._all_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                info = process.memory_full_info()
                total += getattr(info, "pss", info.uss)  # only Linux reports PSS
        return total

    def stop(self) -> None:
        """Kill the processes and their children."""
        for process in self._all_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._processes:
            process.wait()
        for rank in self._ranks:
            rank.close()
        self._server.close()

    def _all_processes(self) -> list[psutil.Process]:
        alive = [process for process in self._processes if process.poll() is None]
        return [*alive, *(child for parent in alive for child in parent.children(recursive=True))]

    def _wait_for(self, channel: Any, while_waiting: Callable[[], None] = lambda: None) -> None:
        while not select.select([channel], [], [], _POLL_SECONDS)[0]:
            if any(process.poll() is not None for process in self._processes):
                raise self._failure()
            while_waiting()

    def _failure(self) -> RunError:
        log = (self._folder / "log").read_text(errors="replace")
        return RunError(f"{self.spec.name} failed. Its output ends:\n{log[-3000:]}")


@contextlib.contextmanager
def launched(spec: JobSpec) -> Iterator[Job]:
    """Launch a job in a temporary folder. On exit, stop the job and remove the folder."""
    with tempfile.TemporaryDirectory(prefix="hookline-", ignore_cleanup_errors=True) as folder:
        job = Job(spec, Path(folder))
        try:
            job.launch()
            yield job
        finally:
            job.stop()


def time_interleaved(
    specs: Sequence[JobSpec], rounds: int, turn_seconds: float, steps: int | None = None
) -> dict[str, Timing]:
    """Time the jobs in `rounds` rounds, in each of which every job has one turn.

    A turn has `steps` steps, or by default as many as take `turn_seconds`. Returns each job's
    timing by name.
    """
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(launched(spec)) for spec in specs]
        # The jobs load in parallel, but step one at a time, so that they fit in one GPU's memory.
        for job in jobs:
            job.run_first_step()
        timings, turns = {}, []
        for job in jobs:
            seconds = job.run_steps(WARMUP_STEPS)
            timings[job.spec.name] = Timing(job.weight_change)
            seconds = job.run_steps(max(1, round(turn_seconds / 4 / seconds)))
            turns.append((job, steps or max(2, round(turn_seconds / seconds))))
        for _ in range(rounds):
            for job, length in turns:
                timings[job.spec.name].seconds.append(job.run_steps(length))
            turns.append(turns.pop(0))  # a different job goes first in each round
        return timings


def peak_memory(spec: JobSpec, steps: int = 8) -> int:
    """Return the job's peak PSS during training, in bytes.

    The job runs alone, because PSS divides shared libraries among the processes that map them.
    """
    with launched(spec) as job:
        job.run_first_step()
        samples = [job.memory()]
        job.run_steps(steps, lambda: samples.append(job.memory()))
        return max(*samples, job.memory())


def startup_seconds(spec: JobSpec) -> float:
    """Return the time from the command to the end of every rank's first step."""
    start = time.perf_counter()
    with launched(spec) as job:
        job.run_first_step()
        return time.perf_counter() - start
