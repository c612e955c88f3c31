"""Access to the open `engine.run.Run`s, for the code below that package that uses their folders."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from .console import is_interactive


class RunFolder(Protocol):
    """The part of a `Run` that loggers, writers, checkpointers and trainers see."""

    holds_logs: bool

    def on_load(self, resume: bool, resumed_at: int | None) -> None: ...

    def watches(self, path: str) -> bool: ...

    def on_write(self, path: str) -> None: ...

    def start(self, resumed_at: int | None) -> None: ...

    def on_train(self, trainer: Any) -> None: ...

    def close(self) -> bool: ...


# The runs by their folder's real path, and under None the current one. This is global because
# `default_setup` returns nothing, and a script then builds its checkpointer and writers from paths.
_runs: dict[str | None, RunFolder | None] = {}
_of_ended_jobs: set[RunFolder | None] = set()


def register_run(folder: str, run: RunFolder) -> None:
    _runs[os.path.realpath(folder)] = run


def run_in(folder: str) -> RunFolder | None:
    """Return the run that this process has opened in `folder`, if any."""
    return _runs.get(os.path.realpath(folder))


@contextmanager
def closing_runs() -> Iterator[None]:
    """Wrap a job, so that the runs that it leaves open do not lock a later job out.

    A script may go on using them until its next job. A notebook lives long, and closes all at once.
    """
    _close(set(_runs.values()) if is_interactive() else _of_ended_jobs)
    _of_ended_jobs.clear()
    earlier = set(_runs.values())
    try:
        yield
    finally:
        _of_ended_jobs.update(set(_runs.values()) - earlier)
        if is_interactive():
            _close(_of_ended_jobs)


def _close(runs: set[RunFolder | None]) -> None:
    closed = [run for run in runs if run and run.close()]
    for folder in [folder for folder, run in _runs.items() if run in closed]:
        del _runs[folder]


def set_current_run(run: RunFolder | None) -> None:
    _runs[None] = run


def current_run() -> RunFolder | None:
    """Return the run that a trainer starts: that of `default_setup`, or of `with run:`."""
    return _runs.get(None)


def announce_write(path: str) -> None:
    """Call this before changing the file at `path`, which may belong to an earlier run."""
    for folder, run in list(_runs.items()):
        if folder and run and run.watches(path) and _real(path).is_relative_to(folder):
            run.on_write(path)


def holds_log(path: str) -> bool:
    """Return whether the log file at `path` belongs to an earlier run, and must not change yet."""
    held = [folder for folder, run in _runs.items() if run and run.holds_logs]
    return bool(held) and str(_real(path).parent) in held


def stop_holding_logs() -> None:
    for run in filter(None, _runs.values()):
        run.holds_logs = False


def _real(path: str) -> Path:
    folder, name = os.path.split(path)
    return Path(os.path.realpath(folder), name)
