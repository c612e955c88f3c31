"""Lets a project import its own module named `engine`, which is also Hookline's name."""

import builtins
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

import engine

_ALIAS = "project_engine"
_HOOKLINE = os.path.dirname(os.path.realpath(engine.__file__))


def redirect_engine_imports(script_folder: str) -> None:
    """Make `import engine` give what it would without Hookline, in the files of that project."""
    # Scripts add the working directory or their parent folder to the path.
    if any(map(_other_engine_in, [*sys.path, os.getcwd(), os.path.dirname(script_folder)])):
        builtins.__import__ = _Importer(builtins.__import__)


def _other_engine_in(folder: str) -> importlib.machinery.ModuleSpec | None:
    is_hookline = os.path.realpath(os.path.join(folder, "engine")) == _HOOKLINE
    return None if is_hookline else importlib.machinery.PathFinder.find_spec("engine", [folder])


class _Importer:
    def __init__(self, original: Any) -> None:
        self._original = original

    def __call__(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        top, dot, rest = name.partition(".")
        is_statement = not isinstance(fromlist, list)  # pickle passes a list, and needs Hookline
        importer = (globals or {}).get("__file__")
        if top == "engine" and not level and is_statement and _means_its_own(importer):
            name = _ALIAS + dot + rest
        return self._original(name, globals, locals, fromlist, level)


def _means_its_own(importer: str | None) -> bool:
    """Return whether the file `importer` is beside another `engine`, and load that one if so."""
    if not importer or _is_inside(importer, _HOOKLINE):
        return False
    for folder in sys.path:
        if _is_inside(importer, os.path.realpath(folder)) and (found := _other_engine_in(folder)):
            if _ALIAS not in sys.modules:
                _load(found)
            return True
    return False


def _load(found: importlib.machinery.ModuleSpec) -> None:
    loader = found.origin and importlib.machinery.SourceFileLoader(_ALIAS, found.origin)
    spec = importlib.machinery.ModuleSpec(_ALIAS, loader or None, origin=found.origin)
    spec.has_location = bool(loader)
    spec.submodule_search_locations = list(found.submodule_search_locations or ()) or None
    sys.modules[_ALIAS] = module = importlib.util.module_from_spec(spec)
    if loader:  # a folder without `__init__.py` has none
        loader.exec_module(module)


def _is_inside(path: str, folder: str) -> bool:
    return os.path.realpath(path).startswith(folder + os.sep)
