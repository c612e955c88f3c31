"""What the registries, the catalogs and the config's keys have in common.

A module or a cell that runs again may replace what it registered, and ranks that do not import the
main script get the caller's entries.
"""

import importlib
import itertools
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from types import FrameType
from typing import Any, NamedTuple


class Origin(NamedTuple):
    """One execution of top-level code. All cells of a notebook are one module without a file."""

    module: str | None
    file: str | None
    execution: int

    def is_rerun_of(self, earlier: "Origin") -> bool:
        return self[:2] == earlier[:2] and self.execution != earlier.execution


class Table(NamedTuple):
    """A global object, such as a registry, and the function that returns its entries."""

    owner: object
    entries: Callable[[], MutableMapping[Any, Any]]


TableName = tuple[str, str, int]
"""The module that creates a table, what it holds, and how many such the module created before."""

# These are global because the tables that they describe are.
_origins: dict[Hashable, Origin | None] = {}
_executions: dict[int, object] = {}  # by id, which stays unique while the object is kept
_tables: dict[TableName, tuple[Origin, Table]] = {}
_has_callers_entries = False


def claim(key: Hashable, is_taken: bool) -> bool:
    """Return whether the running code may set the entry `key`, and if so record that it did."""
    if is_taken and not may_replace(key):
        return False
    _origins[key] = _current_origin()
    return True


def may_replace(key: Hashable) -> bool:
    """Return whether the entry is from an earlier execution of the running module or notebook."""
    if key not in _origins:
        return _has_callers_entries
    earlier, now = _origins[key], _current_origin()
    return bool(earlier and now and now.is_rerun_of(earlier))


def origin_of(key: Hashable) -> Origin | None:
    return _origins.get(key)


def _top_level_frames() -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return (frame for frame in frames if frame.f_code.co_name == "<module>")


def _current_origin() -> Origin | None:
    frame = next(_top_level_frames(), None)
    if frame is None:  # another thread
        return None
    file, caller = frame.f_globals.get("__file__"), frame.f_back
    execution: object
    if file == frame.f_code.co_filename:
        execution = frame.f_code  # the frame would keep the variables of its callers alive
    elif caller and caller.f_globals.get("__name__") == "IPython.core.interactiveshell":
        # IPython executes each statement of a cell by itself.
        file, execution = None, getattr(caller.f_locals.get("result"), "info", frame)
    else:
        file, execution = None, frame
    _executions[id(execution)] = execution
    return Origin(frame.f_globals.get("__name__"), file, id(execution))


def share_with_ranks(
    kind: str, owner: object, entries: Callable[[], MutableMapping[Any, Any]]
) -> None:
    """Declare a table. Its owner is then sent to ranks by name, and its entries by value."""
    origin = _current_origin()
    if origin and origin.module and origin.file and origin.module != "__main__":
        names = ((origin.module, kind, index) for index in itertools.count())
        name = next(n for n in names if n not in _tables or _tables[n][0] != origin)
        _tables[name] = origin, Table(owner, entries)


def running_modules() -> set[str]:
    """Return the modules whose import has not ended. A rank would call `launch` if it began one."""
    return {frame.f_globals.get("__name__", "") for frame in _top_level_frames()} & set(sys.modules)


def registering_modules() -> list[str]:
    """Return the modules that a rank imports so that its tables are as they are here."""
    origins = [*(origin for origin, _ in _tables.values()), *_origins.values()]
    names = dict.fromkeys(each.module for each in origins if each and each.file and each.module)
    running = tuple(f"{name}." for name in {"__main__", "__mp_main__", *running_modules()})
    return [name for name in names if name in sys.modules and not f"{name}.".startswith(running)]


def shared_tables() -> dict[TableName, Table]:
    """Return the tables that a rank has too, once it has imported `registering_modules`."""
    modules = set(registering_modules())
    return {name: table for name, (_, table) in _tables.items() if name[0] in modules}


def accept_callers_entries(modules: list[str]) -> None:
    """Import `modules` in a rank. It may replace what the caller's script or cells registered."""
    global _has_callers_entries
    for name in modules:
        importlib.import_module(name)
    _has_callers_entries = True
