"""Imports the modules and files that a config names in `IMPORTS`."""

import hashlib
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from ..utils import InputError, did_you_mean


def import_user_modules(names: Iterable[str | os.PathLike]) -> None:
    """Import each module name or `.py` path, unless its file is already imported.

    A file's folder, or the working directory for a module name, is appended to `sys.path`, so it
    cannot shadow another module. An entry that ends in `/` and is no package only appends that
    folder. Exceptions from the imported code propagate unchanged.
    """
    for entry in [names] if isinstance(names, str) else names:
        name = os.fspath(entry)
        importlib.invalidate_caches()  # the file may be newer than Python's listing of its folder
        if name.endswith("/") and os.path.isdir(name) and not os.path.exists(f"{name}__init__.py"):
            _add_to_path(Path(name).resolve())
        elif name.endswith(".py") or "/" in name or "\\" in name:
            path = _find_file(name)
            _add_to_path(path.parent)
            if not _is_imported(path):
                importlib.import_module(_module_name(path) or _alias(path))
        else:
            _import_name(name)


def _find_file(name: str) -> Path:
    for spelling in (name, name.replace("\\", "/")):
        path = Path(os.path.expanduser(spelling))
        for candidate in (path, path / "__init__.py"):
            if candidate.suffix == ".py" and candidate.is_file():
                return candidate.resolve()
    hint = did_you_mean(path.name, (file.name for file in path.parent.glob("*.py")))
    raise InputError(
        f"IMPORTS names {name}, but there is no such .py file.{hint} A relative path starts from "
        f"the working directory ({os.getcwd()}) or from the config file's folder."
    )


def _import_name(name: str) -> None:
    if name in sys.modules:
        return
    _add_to_path(Path.cwd())
    spec = _find_spec(name)
    if spec is None:
        hint = did_you_mean(name, (file.stem for file in Path.cwd().glob("*.py")))
        raise InputError(
            f"IMPORTS names the module {name!r}, which is neither installed nor in the working "
            f"directory ({os.getcwd()}).{hint} Install it, or give the path of its .py file."
        )
    if not (spec.origin and _is_imported(Path(spec.origin).resolve())):
        importlib.import_module(name)


def _module_name(path: Path) -> str | None:
    """Return the name that imports `path`, including its package, or None if there is none."""
    top = path
    while (top.parent / "__init__.py").is_file() and top.parent != top:
        top = top.parent
    parts = [*path.relative_to(top.parent).with_suffix("").parts]
    if not all(part.isidentifier() for part in parts):
        return None
    _add_to_path(top.parent)
    spec = _find_spec(parts[0])
    expected = top if top == path else top / "__init__.py"
    if spec is None or spec.origin is None or Path(spec.origin).resolve() != expected:
        return None
    return ".".join(parts).removesuffix(".__init__")


def _alias(path: Path) -> str:
    """Return a module name for a file whose own name is taken or is not an identifier."""
    digest = hashlib.sha256(os.fsencode(path)).hexdigest()[:8]
    return re.sub(r"\W", "_", path.stem) + f"_hookline_{digest}"


class _AliasFinder:
    """Imports aliases from `sys.path`. Spawned workers inherit it, so pickles load there too."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if path is None and re.search(r"_hookline_[0-9a-f]{8}$", name):
            for folder in reversed(sys.path):
                for file in Path(folder).glob("*.py"):
                    if _alias(file) == name:
                        return importlib.util.spec_from_file_location(name, file)
        return None


sys.meta_path.append(_AliasFinder)


def _find_spec(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name) if re.fullmatch(r"[\w-]+(\.[\w-]+)*", name) else None
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise  # the parent package exists, and one of its own imports failed
    except ValueError:  # a module of that name was made by hand and has no spec
        return None


def _is_imported(path: Path) -> bool:
    """Return whether `path` is already imported under any name, such as `__main__`."""
    for module in list(sys.modules.values()):
        # Ordinary attribute access would make a lazy module load itself.
        is_module = issubclass(type(module), ModuleType)
        file = object.__getattribute__(module, "__dict__").get("__file__") if is_module else None
        if isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path:
            return True
    return False


def _add_to_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
