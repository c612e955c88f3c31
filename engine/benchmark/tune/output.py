"""Writes the tuned config, which names the user's config as its base and runs from any folder."""

import os
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

from engine.config import CfgNode, flatten
from engine.config.differences import same_value
from engine.config.files import BASE_KEY, config_paths
from engine.config.overrides import parse_overrides
from engine.config.values import to_plain
from engine.config.yaml_format import dump_yaml
from engine.data import DatasetCatalog
from engine.parallel.shard_gather import put
from engine.utils import InputError
from engine.utils.file_io import is_remote, write_text

from .peaks import Changes

_DATASET_KEYS = ("DATASETS.TRAIN", "DATASETS.TEST")
# Under other keys, a word such as `mlp` may be a name, even if a folder has it too.
_PATH_KEY = re.compile("data|root|dir|folder|path|file|weights|pretrained|checkpoint", re.I)


class TunedConfig:
    """The file at `path`. Construct it before the search, which checks that it can be written.

    Args:
        cfg: the result of `config_file` and `overrides`.
    """

    def __init__(self, path: str, cfg: CfgNode, config_file: str, overrides: Sequence[str]) -> None:
        self.path = os.path.expanduser(path)
        bases = [_absolute(each) for each in config_paths(config_file)] if config_file else []
        _require_writable(self.path, bases)
        self._settings: Changes = {BASE_KEY: bases[-1]} if bases else {}
        for layer in parse_overrides(overrides):
            for key in flatten(layer):
                self._settings.pop(key, None)  # of MAX_ITER and MAX_EPOCHS, the last one wins
                self._settings[key] = reduce(getitem, key.split("."), cfg)
        locator = _Locator()
        self._settings |= locator.changes(cfg)
        self.notes = locator.doubts

    def write(self, changes: Changes, comments: Iterable[str]) -> None:
        nested: dict[str, Any] = {}
        for key, value in (self._settings | changes).items():
            put(nested, tuple(key.split(".")), to_plain(key, value))
        lines = [f"# {line}\n" for each in comments for line in textwrap.wrap(each, 98)]
        try:
            write_text(self.path, "".join(lines) + dump_yaml(nested))
        except OSError as error:
            raise InputError(
                f"Cannot write {self.path}: {error}. Give another --output."
            ) from error


def _absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(path)


def _require_writable(path: str, bases: list[str]) -> None:
    if os.path.realpath(path) in map(os.path.realpath, bases):
        raise InputError(f"--output is {path}, which the tuned config builds on. Name a new file.")
    if not path.endswith((".yaml", ".yml")) or os.path.isdir(path):
        raise InputError(f"--output is {path}. Name a file that ends in .yaml.")
    folder = os.path.dirname(os.path.abspath(path))
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    if not (is_remote(path) or (os.path.isdir(folder) and os.access(folder, os.W_OK))):
        raise InputError(f"--output is {path}, but {folder} is no folder that can be written to.")


class _Locator:
    """Makes absolute the settings that name inputs relative to the working directory.

    Attributes:
        doubts: for each word that may be a name or a path, a sentence that says so.
    """

    def __init__(self) -> None:
        self.doubts: list[str] = []

    def changes(self, cfg: CfgNode) -> Changes:
        values = flatten(cfg)
        located = {key: self._locate(value, key) for key, value in values.items()}
        located |= {"IMPORTS": _located_imports(cfg.IMPORTS), "OUTPUT_DIR": cfg.OUTPUT_DIR}
        return {key: value for key, value in located.items() if not same_value(value, values[key])}

    def _locate(self, value: Any, key: str) -> Any:
        if isinstance(value, list | tuple):
            return [self._locate(each, key) for each in value]
        if isinstance(value, Mapping):
            return {name: self._locate(each, f"{key}.{name}") for name, each in value.items()}
        if not isinstance(value, str) or os.path.isabs(value) or not os.path.exists(value):
            return value
        if key in ("IMPORTS", "OUTPUT_DIR") or (key in _DATASET_KEYS and value in DatasetCatalog):
            return value
        if _PATH_KEY.search(key) or "/" in value or os.path.splitext(value)[1]:
            return os.path.abspath(value)
        self.doubts.append(f"If {key} {value} is a path, make it absolute to run from elsewhere.")
        return value


def _located_imports(names: Sequence[str]) -> list[str]:
    """A module keeps its name, by which it may import its siblings, and gets its folder first."""
    tops = [name.partition(".")[0] for name in names if not _is_path(name)]
    is_needed = any(os.path.isdir(top) or os.path.isfile(f"{top}.py") for top in tops)
    folder = [f"{os.getcwd()}/"] if is_needed else []
    return folder + [_absolute_import(name) for name in names]


def _absolute_import(name: str) -> str:
    if not (_is_path(name) and os.path.exists(name)):
        return name
    return os.path.abspath(name) + ("/" if name.endswith("/") else "")


def _is_path(name: str) -> bool:
    return name.endswith(".py") or "/" in name
