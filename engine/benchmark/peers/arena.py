"""Training jobs that take turns on the machine, so that its changing load hits them alike."""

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
_LOOK_SECONDS = 0.05


@dataclass(frozen=True)
class Contender:
    """A way to train a workload. Its ranks call `Stopwatch.tick` after each step."""

    name: str
    ranks: int
    commands: Sequence[Sequence[str]]  # one for each process to start; each also gets `--arena`
    environment: dict[str, str] = field(default_factory=dict)
    baseline: str | None = None  # whom to compare with, if not the first contender


class Job:
    """A contender's processes. Between laps they are asleep."""

    def __init__(self, contender: Contender, folder: Path) -> None:
        self.contender = contender
        self.distance = 0.0  # how far the last layer's weights have moved
        self._folder = folder
        self._processes: list[psutil.Popen] = []
        self._ranks: list[Connection] = []

    def start(self) -> float:
        """Run until every rank has made its first step, and return the seconds that took."""
        address = str(self._folder / "arena")
        with socket.socket(socket.AF_UNIX) as server, open(self._folder / "log", "wb") as log:
            server.bind(address)
            server.listen(self.contender.ranks)
            start = time.perf_counter()
            for command in self.contender.commands:
                self._processes.append(
                    psutil.Popen(
                        [*command, "--arena", address],
                        cwd=self._folder,
                        env={**os.environ, **self.contender.environment},
                        stdout=log,
                        stderr=subprocess.STDOUT,
                    )
                )
            while len(self._ranks) < self.contender.ranks:
                self._wait_for(server)
                self._ranks.append(Connection(server.accept()[0].detach()))
        self._finish_lap()
        return time.perf_counter() - start

    def lap(self, steps: int, meanwhile: Callable[[], None] = lambda: None) -> float:
        """Run `steps` steps, and return the slowest rank's seconds for one."""
        for rank in self._ranks:
            rank.send(steps)
        return self._finish_lap(meanwhile) / steps

    def memory(self) -> int:
        """The bytes (PSS) of all its processes: launcher, ranks and workers."""
        total = 0
        for process in self._all_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                info = process.memory_full_info()
                total += getattr(info, "pss", info.uss)  # only Linux knows PSS
        return total

    def stop(self) -> None:
        for process in self._all_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._processes:
            process.wait()
        for rank in self._ranks:
            rank.close()

    def _all_processes(self) -> list[psutil.Process]:
        alive = [process for process in self._processes if process.poll() is None]
        return [*alive, *(child for parent in alive for child in parent.children(recursive=True))]

    def _finish_lap(self, meanwhile: Callable[[], None] = lambda: None) -> float:
        reports = []
        for rank in self._ranks:
            self._wait_for(rank, meanwhile)
            try:
                reports.append(rank.recv())
            except EOFError:
                time.sleep(1)  # for the traceback to reach the log
                raise self._failure() from None
        seconds, self.distance = max(reports)
        return seconds

    def _wait_for(self, channel: Any, meanwhile: Callable[[], None] = lambda: None) -> None:
        while not select.select([channel], [], [], _LOOK_SECONDS)[0]:
            if any(process.poll() is not None for process in self._processes):
                raise self._failure()
            meanwhile()

    def _failure(self) -> RunError:
        log = (self._folder / "log").read_text(errors="replace")
        return RunError(f"{self.contender.name} failed. Its output ends:\n{log[-3000:]}")


@contextlib.contextmanager
def job_of(contender: Contender) -> Iterator[Job]:
    """A job, not yet started, of which nothing is left afterwards."""
    with tempfile.TemporaryDirectory(prefix="hookline-", ignore_cleanup_errors=True) as folder:
        job = Job(contender, Path(folder))
        try:
            yield job
        finally:
            job.stop()


def race(
    contenders: Sequence[Contender], rounds: int, lap_seconds: float, steps: int | None = None
) -> dict[str, dict[str, Any]]:
    """Each contender's `"seconds"` for a step in each round, and its `"distance"` after warming up.

    A lap has `steps` steps, or by default as many as fill `lap_seconds`.
    """
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(job_of(contender)) for contender in contenders]
        results: dict[str, dict[str, Any]] = {}
        laps = []
        for job in jobs:
            job.start()
            seconds = job.lap(WARMUP_STEPS)
            results[job.contender.name] = {"distance": job.distance, "seconds": []}
            seconds = job.lap(max(1, round(lap_seconds / 4 / seconds)))
            laps.append((job, steps or max(2, round(lap_seconds / seconds))))
        for _ in range(rounds):
            for job, length in laps:
                results[job.contender.name]["seconds"].append(job.lap(length))
            laps.append(laps.pop(0))  # nobody is always first
        return results


def peak_memory(contender: Contender, steps: int = 8) -> int:
    """The most bytes that the job holds in training. It runs alone, as jobs share libraries."""
    with job_of(contender) as job:
        job.start()
        samples = [job.memory()]
        job.lap(steps, lambda: samples.append(job.memory()))
        return max(*samples, job.memory())


def startup_seconds(contender: Contender) -> float:
    """The time from the command to the end of every rank's first step."""
    with job_of(contender) as job:
        return job.start()
