"""Runs a script with Detectron2's names replaced, in this process and in those that it starts."""

import functools
import itertools
import multiprocessing.spawn
import os
import runpy
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

import engine
from engine import comm
from engine.utils import InputError

from .job import job
from .project_engine import redirect_engine_imports


def run_script(
    script: str, arguments: Sequence[str], keep_loader: bool, settings: Mapping[str, Any]
) -> None:
    """Run `script` as `python script arguments...` would, with `settings` for Hookline's keys."""
    if not os.path.isfile(script):
        raise InputError(f"There is no script {script}. Name the project's training script.")
    sys.argv = [script, *arguments]
    sys.path[0] = _folder_of(script)
    _prepare(os.path.abspath(script), keep_loader, settings)
    try:
        runpy.run_path(job.script, run_name="__main__")
    except ModuleNotFoundError as error:
        if error.name != "detectron2":
            raise
        raise InputError(
            f"{sys.executable} has no Detectron2. Install Hookline into the environment that the "
            "project runs in."
        ) from None


def _folder_of(script: str) -> str:
    return os.path.dirname(os.path.realpath(script))


def _prepare(script: str, keep_loader: bool, settings: Mapping[str, Any]) -> None:
    job.script, job.keep_loader = script, keep_loader
    for key, value in settings.items():
        job.settings.set(key, value)
    sys.meta_path.insert(0, _ReplaceOnImport())
    redirect_engine_imports(_folder_of(script))
    register_optimizer_step_pre_hook(job.on_update)
    # A new process unpickles this data before it imports the script.
    preparation = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: preparation(name) | _for_child()


class _ReplaceOnImport:
    """Waits for the script's own import, before which it may set variables or `sys.path`."""

    def find_spec(self, name: str, *_: object) -> Any:
        if name != "detectron2":
            return None
        others = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, others), None)
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, exec_module: Callable[[Any], None], module: Any) -> None:
        exec_module(module)
        from .names import replace_names

        replace_names(launch)


class _Call(functools.partial[Any]):
    """Is called where it is unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return self.func, self.args


def _for_child() -> dict[str, Any]:
    """The first call keeps the second from finding an `engine` in the working directory."""
    root = os.path.dirname(os.path.dirname(engine.__file__))
    find_hookline = _Call(exec, f"import sys; sys.path.insert(0, {root!r})", {})
    start = job.script, job.keep_loader, job.settings.given
    return {"hookline": [find_hookline, _Call(_prepare_child, sys.path, *start)]}


def _prepare_child(path: list[str], *start: Any) -> None:
    sys.path = path
    _prepare(*start)


def launch(
    main_func: Callable[..., Any],
    num_gpus_per_machine: int,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str | None = None,
    args: Sequence[Any] = (),
    timeout: Any = None,
) -> None:
    """Hookline's `launch`, which also tells Detectron2's `comm` the ranks of each machine."""
    engine.launch(
        functools.partial(_call_on_rank, main_func),
        *(num_gpus_per_machine, num_machines, machine_rank, dist_url, args),
        **{"timeout": timeout} if timeout else {},
        device="cpu" if _asks_for_cpu(sys.argv) else None,
        import_main=True,
    )


def _asks_for_cpu(words: Sequence[str]) -> bool:
    return "train.device=cpu" in words or ("MODEL.DEVICE", "cpu") in itertools.pairwise(words)


def _call_on_rank(main_func: Callable[..., Any], *args: Any) -> None:
    if comm.get_world_size() > 1:
        from detectron2.utils import comm as their_comm

        their_comm._LOCAL_PROCESS_GROUP = comm.get_local_process_group()
    main_func(*args)
