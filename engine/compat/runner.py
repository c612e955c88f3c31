"""Runs a script with Detectron2's names replaced, in this process and on each rank."""

import functools
import importlib.util
import itertools
import multiprocessing.spawn
import os
import pickle
import runpy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

import engine
from engine import comm
from engine.utils import InputError

from .job import job
from .project_engine import redirect_engine_imports

_Start = tuple[str, bool, Mapping[str, Any]]  # the arguments of `_prepare`


def run_script(
    script: str, arguments: Sequence[str], keep_loader: bool, settings: Mapping[str, Any]
) -> None:
    """Run `script` as `python script arguments...` would, with `settings` for Hookline's keys."""
    if not os.path.isfile(script):
        raise InputError(f"There is no script {script}. Name the project's training script.")
    if importlib.util.find_spec("detectron2") is None:
        raise InputError(
            f"{sys.executable} has no Detectron2. Install Hookline into the environment that the "
            "project runs in."
        )
    sys.argv = [script, *arguments]
    sys.path[0] = _folder_of(script)
    _prepare(os.path.abspath(script), keep_loader, settings)
    runpy.run_path(job.script, run_name="__main__")


def _folder_of(script: str) -> str:
    return os.path.dirname(os.path.realpath(script))


def _prepare(script: str, keep_loader: bool, settings: Mapping[str, Any]) -> None:
    from .names import replace_names

    job.script, job.keep_loader = script, keep_loader
    for key, value in settings.items():
        job.settings.set(key, value)
    replace_names(launch)
    redirect_engine_imports(_folder_of(script))
    if comm.is_main_process():  # the other ranks may have no writers
        register_optimizer_step_pre_hook(lambda *_: job.settings.require_applied())


def launch(
    main_func: Callable[..., Any],
    num_gpus_per_machine: int,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = None,
    args: Sequence[Any] = (),
    timeout: Any = None,
) -> None:
    """Hookline's `launch`, whose ranks replace the names before they import the script."""
    options = {"timeout": timeout} if timeout else {}
    call = _ScriptCall(functools.partial(main_func, *args))
    # multiprocessing would import the script first, and look for Hookline in its folder.
    path = [folder for folder in sys.path if folder != _folder_of(job.script)]
    with _as_main(ModuleType("__main__"), path):
        engine.launch(
            call,
            *(num_gpus_per_machine, num_machines, machine_rank, dist_url),
            max_restarts=getattr(args[0], "max_restarts", 0) if args else 0,
            device="cpu" if _asks_for_cpu(sys.argv) else None,
            import_main=True,
            **options,
        )


def _asks_for_cpu(words: Sequence[str]) -> bool:
    pairs = itertools.pairwise(words)
    return "train.device=cpu" in words or ("MODEL.DEVICE", "cpu") in pairs


@contextmanager
def _as_main(module: ModuleType, path: list[str]) -> Iterator[None]:
    before = sys.modules["__main__"], sys.path
    sys.modules["__main__"], sys.path = module, path
    try:
        yield
    finally:
        sys.modules["__main__"], sys.path = before


class _ScriptCall:
    """A call into the script. It unpickles as a function that first imports the script."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self._as_script = functools.partial(_as_main, sys.modules["__main__"], sys.path)

    def __call__(self) -> None:
        with self._as_script():
            _call_on_rank(self._call)

    def __reduce__(self) -> tuple[Any, ...]:
        with self._as_script():
            start = job.script, job.keep_loader, job.settings.given
            arguments = start, list(sys.path), pickle.dumps(self._call)
        return functools.partial, (_import_and_call, *arguments)


def _import_and_call(start: _Start, path: list[str], pickled_call: bytes) -> None:
    sys.path = path
    _prepare(*start)
    multiprocessing.spawn.import_main_path(job.script)
    _call_on_rank(pickle.loads(pickled_call))


def _call_on_rank(call: Callable[[], Any]) -> None:
    if comm.get_world_size() > 1:
        from detectron2.utils import comm as their_comm

        their_comm._LOCAL_PROCESS_GROUP = comm.get_local_process_group()
    call()
