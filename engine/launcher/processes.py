"""Starts ranks from a fork server, as processes that are killed when their launcher dies."""

import atexit
import fcntl
import gc
import io
import logging
import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import pickle
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import PathFinder
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

from engine.utils import InputError, seed_all_rng
from engine.utils.signals import stop_signals, stop_signals_blocked

from .output import Output

# None of these starts a thread pool or touches CUDA, so it is safe to fork afterwards. Every
# optimizer imports dynamo, which takes nearly as long as torch itself.
_PRELOADED = ["torch", "torch._dynamo", "engine", "engine.launcher.gc_freeze"]
_BUFFERED_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def start_fork_server() -> None:
    """Start the process that imports torch once for all ranks."""
    multiprocessing.set_forkserver_preload(_PRELOADED)
    # A script's folder, or the working directory, may have another package named `engine`.
    path, sys.path = sys.path, [folder for folder in sys.path if not _has_other_engine(folder)]
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        # The server must survive a signal to the whole job, and a rank must not get one before
        # it can handle it. Two blocks, because starting the tracker unblocks the signals.
        with stop_signals_blocked():
            multiprocessing.resource_tracker.ensure_running()
        with stop_signals_blocked():
            multiprocessing.forkserver.ensure_running()
    finally:
        sys.path = path
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def _has_other_engine(folder: str) -> bool:
    is_hookline = os.path.exists(os.path.join(folder, "engine", "launcher", "gc_freeze.py"))
    return not is_hookline and PathFinder.find_spec("engine", [folder]) is not None


@dataclass(frozen=True)
class RankStarter:
    """Starts a job's ranks.

    Attributes:
        import_main: whether they import the main script.
        outputs: what replaces the standard streams that they inherit from the fork server.
    """

    import_main: bool
    outputs: list[Output]

    def start(
        self, function: Callable[..., int], args: tuple[Any, ...], variables: Mapping[str, str]
    ) -> BaseProcess:
        """Fork a process that exits with `function(*args)`, with `variables` in its environment."""
        arguments = function, args, {**os.environ, **variables}, self.outputs
        process = multiprocessing.get_context("forkserver").Process(target=_main, args=arguments)
        main = sys.modules["__main__"]
        if not self.import_main:  # multiprocessing has no option for this
            sys.modules["__main__"] = ModuleType("__main__")
        try:
            process.start()
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(
                f"The function or the arguments given to launch cannot be pickled: {error}. Define "
                "them at the top level of a file, or pass import_main=False to send their code."
            ) from None
        finally:
            sys.modules["__main__"] = main
        return process


def _main(
    function: Callable[..., int],
    args: tuple[Any, ...],
    environment: dict[str, str],
    outputs: list[Output],
) -> None:
    _die_with_launcher()
    for output in outputs:
        output.connect()
    os.environ.clear()
    os.environ.update(environment)
    # Do not inherit the fork server's start method or random state.
    multiprocessing.set_start_method(None, force=True)
    seed_all_rng()
    stop_signals.supervised = True
    code = function(*args)
    _run_exit_handlers()
    if code:
        os._exit(code)  # without waiting for threads, which may be stuck in a collective


def _die_with_launcher() -> None:
    launcher: Any = multiprocessing.parent_process()
    pipe = launcher.sentinel  # the launcher holds its other end
    if hasattr(fcntl, "F_SETSIG"):
        # The kernel sends SIGKILL when that end closes, even if this process is stuck.
        fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)

    def kill_when_closed() -> None:
        multiprocessing.connection.wait([pipe])
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=kill_when_closed, daemon=True).start()


def _run_exit_handlers() -> None:
    """Run exit handlers and flush open files, which a forked process does not do by itself."""
    atexit._run_exitfuncs()
    # Newer Pythons clear the exit handlers that were registered before the fork.
    weakref.finalize._exitfunc()  # type: ignore[attr-defined]
    logging.shutdown()
    files = [each for each in gc.get_objects() if type(each) in _BUFFERED_FILES]
    for file in [*files, sys.stdout, sys.stderr]:
        with suppress(OSError, ValueError):
            file.flush()
