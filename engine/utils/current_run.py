"""Access to the open `engine.run.Run`s, for the code below that package that uses their folders."""

import os
from pathlib import Path
from typing import Protocol


class RunFolder(Protocol):
    """The part of a `Run` that loggers, writers, checkpointers and trainers see."""

    holds_logs: bool

    def on_load(self, resume: bool, resumed_at: int | None) -> None: ...

    def on_write(self, path: str) -> None: ...

    def start(self, resumed_at: int | None) -> None: ...

    def close(self) -> bool: ...


# The runs by their folder's real path, and under None the current one. This is global because
# `default_setup` returns nothing, and a script then builds its checkpointer and writers from paths.
_runs: dict[str | None, RunFolder | None] = {}


def register_run(folder: str, run: RunFolder) -> None:
    _runs[os.path.realpath(folder)] = run


def run_in(folder: str) -> RunFolder | None:
    """Return the run that this process has opened in `folder`, if any."""
    return _runs.get(os.path.realpath(folder))


def open_runs() -> set[RunFolder]:
    """Return the runs that this process has opened."""
    return {run for run in _runs.values() if run}


def close_runs(runs: set[RunFolder]) -> None:
    """Unlock and forget those of `runs` that are not training, so that another job may follow."""
    closed = [run for run in runs if run.close()]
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
        if folder and run and _real(path).is_relative_to(folder):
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
