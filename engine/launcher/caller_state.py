"""The settings of the process that calls `launch`, for ranks that do not run its script again."""

import functools
import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import torch

from engine.utils.registrations import accept_callers_entries, registering_modules

_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(path: str) -> _Switch:
    owner, _, name = f"torch.{path}".rpartition(".")
    target = resolve_name(owner)
    return functools.partial(getattr, target, name), functools.partial(setattr, target, name)


def _switches() -> list[_Switch]:
    """Return the getter and the setter of each of torch's options that can change a result."""
    cuda = torch.backends.cuda
    # torch has an older and a newer interface for TF32. The older one also sets the newer one.
    precisions = ["", ".cuda.matmul", ".cudnn", ".cudnn.conv", ".cudnn.rnn"]
    precisions += [".mkldnn.matmul", ".mkldnn.conv", ".mkldnn.rnn"]
    return [
        (torch.get_default_dtype, torch.set_default_dtype),
        (lambda: torch.get_default_device().type, torch.set_default_device),
        (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        *(
            (getattr(cuda, f"{kind}_sdp_enabled"), getattr(cuda, f"enable_{kind}_sdp"))
            for kind in ("flash", "mem_efficient", "math", "cudnn")
        ),
        *(
            _attribute(f"backends.cudnn.{name}")
            for name in ("enabled", "benchmark", "deterministic", "allow_tf32")
        ),
        *(
            _attribute(f"backends.cuda.matmul.allow_{kind}_reduced_precision_reduction")
            for kind in ("fp16", "bf16")
        ),
        _attribute("backends.cuda.matmul.allow_fp16_accumulation"),
        _attribute("backends.mkldnn.enabled"),
        _attribute("backends.mkldnn.deterministic"),
        _attribute("utils.deterministic.fill_uninitialized_memory"),
        *(_attribute(f"backends{owner}.fp32_precision") for owner in precisions),
    ]


def _read(getter: Callable[[], Any]) -> Any:
    with suppress(RuntimeError):  # TF32's older interface refuses once the newer one was used
        return getter()


class _ModuleFinder:
    """Finds the caller's modules that `sys.path` does not lead to, such as pytest's test files."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[str | None, list[str] | None]] = {}
        for name, module in list(sys.modules.items()):
            if type(module) is ModuleType:  # a look at a lazy module would load it
                file, path = vars(module).get("__file__"), vars(module).get("__path__")
                self._places[name] = file, path if isinstance(path, list) else None

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._places:
            return None
        file, folders = self._places[name]
        if file:
            spec_of = importlib.util.spec_from_file_location
            return spec_of(name, file, submodule_search_locations=folders)
        is_package = any(other.startswith(f"{name}.") for other in self._places)
        return ModuleSpec(name, None, is_package=True) if is_package else None


class CallerState:
    """Records the settings when it is created.

    The working directory and the environment are left out, since every rank gets those.
    """

    def __init__(self) -> None:
        self._path = sys.path[:]  # multiprocessing replaces "" by the first working directory
        self._finder = _ModuleFinder()
        self._modules = registering_modules()
        self._switches = [_read(getter) for getter, _ in _switches()]
        self._threads = torch.get_num_threads()
        # The source of a notebook's cells, for tracebacks. It has no modification time.
        sources: dict[str, Any] = linecache.cache.copy()
        self._cells = {name: entry for name, entry in sources.items() if entry[1:2] == (None,)}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give this rank the settings for good. Load the call in the block."""
        sys.path[:] = self._path
        importlib.invalidate_caches()  # they date from the start of the fork server
        sys.meta_path.append(self._finder)
        linecache.cache.update(self._cells)
        accept_callers_entries(self._modules)
        yield
        # Last, because a module may set a switch that the caller has changed since.
        for (getter, setter), value in zip(_switches(), self._switches, strict=True):
            if value is not None and value != _read(getter):
                setter(value)
        # OpenMP read the variable in the fork server, perhaps before the caller set it.
        asked = os.environ.get("OMP_NUM_THREADS", "")
        threads = int(asked) if asked.isdecimal() else min(self._threads, torch.get_num_threads())
        torch.set_num_threads(max(threads, 1))
