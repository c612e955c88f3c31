"""Takes `main_func` and its arguments to the ranks, and rank 0's result back to the launcher."""

import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.reduction import DupFd
from types import ModuleType
from typing import IO, Any

import cloudpickle
import torch

from engine import comm
from engine.utils import InputError
from engine.utils.registrations import TableName, running_modules, shared_tables

from . import pickling
from .caller_entries import CallerEntries
from .caller_state import CallerState
from .placement import Placement
from .rank import CommonResult


def can_import_main(main_func: Callable[..., Any]) -> bool:
    """Return whether a new process would find what it needs of `__main__` by importing it."""
    main = sys.modules["__main__"]
    if name := getattr(main.__spec__, "name", None):
        # multiprocessing never imports a package's `__main__.py`.
        is_in_main = getattr(getattr(main_func, "func", main_func), "__module__", "") == "__main__"
        return not (name.rpartition(".")[2] == "__main__" and is_in_main)
    return getattr(main, "__file__", "<stdin>") != "<stdin>"


class _AnonymousFile:
    """A file that ranks inherit. It takes no space in `/dev/shm`, and `kill -9` frees it."""

    def __init__(self, inherited: Any = None) -> None:
        if inherited is not None:
            self.descriptor = inherited.detach()
        elif hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("hookline")
        else:
            with tempfile.TemporaryFile() as file:
                self.descriptor = os.dup(file.fileno())

    def __reduce__(self) -> tuple[Any, ...]:
        return _AnonymousFile, (DupFd(self.descriptor),)

    def __len__(self) -> int:
        return os.fstat(self.descriptor).st_size

    def clear(self) -> None:
        os.ftruncate(self.descriptor, 0)
        os.lseek(self.descriptor, 0, os.SEEK_SET)

    def writer(self) -> IO[bytes]:
        return open(self.descriptor, "wb", closefd=False)

    def reader(self) -> mmap.mmap:
        """The descriptor's position is shared by all processes, and that of a mapping is not."""
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)

    def close(self) -> None:
        os.close(self.descriptor)


@dataclass
class _CallByName:
    """multiprocessing pickles this, and the rank imports the main script to load it."""

    main_func: Callable[..., Any]
    args: tuple[Any, ...]

    def load(self) -> tuple[Callable[..., Any], tuple[Any, ...], list[Any]]:
        return self.main_func, self.args, []


@dataclass
class _CallByValue:
    """A rank loads this once it has its GPU, which then gets the tensors of the caller's GPUs."""

    file: _AnonymousFile
    placement: Placement
    caller: CallerState
    tables: list[TableName]
    inherited: list[Any]

    def load(self) -> tuple[Callable[..., Any], tuple[Any, ...], list[Any]]:
        sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
        pickling.copy_main_to_new_processes()
        with self.caller.applied(), self.file.reader() as file:
            owners = {name: table.owner for name, table in shared_tables().items()}
            known = [owners.get(name) for name in self.tables]  # an edit may have removed one
            known += self.inherited
            values, definitions = pickling.load(file, self._devices(), known, fills_main=True)
        return values["main_func"], values["args"], known + definitions

    def _devices(self) -> dict[str, str]:
        if not self.placement.uses_cuda:
            return _all_to_cpu()
        first, count = torch.cuda.current_device(), self.placement.devices_per_rank
        return {f"cuda:{i}": f"cuda:{first + i % count}" for i in range(torch.cuda.device_count())}


def _all_to_cpu() -> dict[str, str]:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return dict.fromkeys([*gpus, "mps", "mps:0"], "cpu")


def _call_and_keep_result(call: _CallByName | _CallByValue, results: _AnonymousFile) -> None:
    # `main_func` may destroy the process group.
    is_main, is_first = comm.is_main_process(), os.environ["LOCAL_RANK"] == "0"
    if is_first:
        results.clear()  # of an attempt in which another rank failed later
    main_func, args, known = call.load()
    result = main_func(*args)
    if (is_main and result is not None) or (is_first and isinstance(result, CommonResult)):
        try:
            with results.writer() as file:
                pickling.dump({"result": result}, file, known)
        except (pickling.UnpicklableError, OSError) as error:
            results.clear()
            _warn_of_lost_result(error)


def _warn_of_lost_result(error: Exception) -> None:
    message = f"warning: launch returns None, since rank 0's result cannot be pickled: {error}."
    print(message, file=sys.stderr, flush=True)


@dataclass
class RemoteCall:
    """Each rank runs `function(*args)`. Afterwards, the launcher calls `result`."""

    function: Callable[..., None]
    args: tuple[Any, ...]
    result: Callable[[], Any]


@contextmanager
def remote_call(
    main_func: Callable[..., Any], args: tuple[Any, ...], placement: Placement, import_main: bool
) -> Iterator[RemoteCall]:
    """Prepare `main_func(*args)` for the ranks that are started in the block."""
    with ExitStack() as stack:
        results = stack.enter_context(closing(_AnonymousFile()))
        call: _CallByName | _CallByValue = _CallByName(main_func, args)
        known: list[Any] = []  # the objects that each rank has a counterpart of
        if not import_main:
            file = stack.enter_context(closing(_AnonymousFile()))
            tables = shared_tables()
            # Only multiprocessing can pass on its queues, locks and shared values.
            inherited = [arg for arg in args if type(arg).__module__.startswith("multiprocessing.")]
            known = [*(table.owner for table in tables.values()), *inherited]
            known += _write_call(main_func, args, file, known)
            call = _CallByValue(file, placement, CallerState(), list(tables), inherited)

        def result() -> Any:
            if not results:
                return None
            try:
                with results.reader() as file:
                    return pickling.load(file, _all_to_cpu(), known)[0]["result"]
            except Exception as error:
                return _warn_of_lost_result(error)

        yield RemoteCall(_call_and_keep_result, (call, results), result)


def _write_call(
    main_func: Callable[..., Any], args: tuple[Any, ...], file: _AnonymousFile, known: list[Any]
) -> list[Any]:
    """Returns the classes and functions that it copied."""
    entries = CallerEntries()

    def write() -> list[Any]:
        file.clear()
        with file.writer() as writer:
            values = {"entries": entries, "main_func": main_func, "args": args}
            return pickling.dump(values, writer, known)

    try:
        with _copying_running_modules():
            with suppress(pickling.UnpicklableError):
                return write()
            entries.leave_out_unpicklable(known)
            return write()
    except pickling.UnpicklableError as error:
        raise InputError(
            f"Each rank needs a copy of the function, its arguments and the global variables that "
            f"they use, and one of them cannot be pickled: {error}. Create that object in the "
            "rank, when it is first used."
        ) from None


@contextmanager
def _copying_running_modules() -> Iterator[None]:
    """Treat a module that calls `launch` while it is imported as a part of the main script."""
    with ExitStack() as stack:
        for name in running_modules() - {"__main__", *cloudpickle.list_registry_pickle_by_value()}:
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield
