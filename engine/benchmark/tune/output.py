"""Writes the tuned config, which names the user's config as its base and runs from any folder."""

import importlib.util
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

from engine.config import CfgNode, flatten
from engine.config.files import BASE_KEY, config_paths
from engine.config.overrides import parse_overrides
from engine.config.values import to_plain
from engine.config.yaml_format import dump_yaml
from engine.data import DatasetCatalog
from engine.parallel.shard_gather import put
from engine.utils import InputError
from engine.utils.file_io import is_remote, write_text

from .peaks import Changes

_PATH_KEYS = ("MODEL.WEIGHTS", "DATASETS.TRAIN", "DATASETS.TEST")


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
        self._settings |= _absolute_paths(cfg)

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


def _absolute_paths(cfg: CfgNode) -> Iterator[tuple[str, Any]]:
    """Yield the settings that name inputs relative to the working directory, made absolute."""
    for key, value in flatten(cfg).items():
        if key != "OUTPUT_DIR" and (located := _located(value, key)) != value:
            yield key, located


def _located(value: Any, key: str) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_located(each, key) for each in value)
    if isinstance(value, Mapping):
        return {name: _located(each, key) for name, each in value.items()}
    if not isinstance(value, str) or os.path.isabs(value):
        return value
    if key == "IMPORTS":
        return _located_module(value)
    if key.startswith("DATASETS.") and value in DatasetCatalog:
        return value
    # Elsewhere a word such as `mlp` is a name, even if a folder has it too.
    is_path = key in _PATH_KEYS or "/" in value or os.path.splitext(value)[1]
    return os.path.abspath(value) if is_path and os.path.exists(value) else value


def _located_module(name: str) -> str:
    if name.endswith(".py") or "/" in name:
        return os.path.abspath(name) if os.path.exists(name) else name
    stem = os.path.abspath(name.replace(".", os.sep))
    own = [
        path for path in (os.path.join(stem, "__init__.py"), f"{stem}.py") if os.path.isfile(path)
    ]
    spec = importlib.util.find_spec(name) if own else None
    return own[0] if spec and spec.origin == own[0] else name
