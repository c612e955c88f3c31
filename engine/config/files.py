"""Finds and reads a config file and its `_BASE_` files."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from ..utils import InputError, did_you_mean, read_text
from ..utils.file_io import is_remote
from .keys import KEYS, Key
from .limits import MAX_BYTES, ConfigSize
from .literals import infer_types
from .values import coerce
from .yaml_format import LocatedDict, errors_at, parse_yaml

BASE_KEY = "_BASE_"


def installed_configs() -> Path:
    """Return the folder of Hookline's own configs, in an installation or a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def read_layers(path: str | os.PathLike) -> list[LocatedDict]:
    """Return the settings of a file's bases and then its own, in the order in which they apply."""
    return _read(_locate(os.fspath(path), beside=""), (), ConfigSize())


def read_saved_config(path: str) -> dict[str, Any]:
    """Return a file that `CfgNode.dump` wrote, as plain values whose keys are not checked."""
    settings = parse_yaml(read_text(path, max_bytes=MAX_BYTES), path)
    with errors_at(path):
        return infer_types(settings)


def _read(path: str, including: tuple[str, ...], size: ConfigSize) -> list[LocatedDict]:
    if path.endswith(".py"):
        raise InputError(
            f"{path} is Python, but a config is a YAML file; Detectron2's LazyConfig is not "
            "supported. Name Python files in the config's IMPORTS."
        )
    settings = parse_yaml(read_text(path, max_bytes=MAX_BYTES), path, size)
    chain = (*including, path)
    layers = [layer for base in _pop_bases(settings, chain) for layer in _read(base, chain, size)]
    if "IMPORTS" in settings and not is_remote(path):
        with errors_at(settings.locations["IMPORTS"]):
            names = coerce(KEYS["IMPORTS"], settings["IMPORTS"])
        settings["IMPORTS"] = [_locate_import(name, path) for name in names]
    return [*layers, settings]


def _pop_bases(settings: LocatedDict, chain: tuple[str, ...]) -> list[str]:
    if BASE_KEY not in settings:
        return []
    with errors_at(settings.locations[BASE_KEY]):
        names = coerce(Key(BASE_KEY, (), items=str), settings.pop(BASE_KEY))
        bases = [_locate(name, beside=chain[-1]) for name in names]
        for base in bases:
            if os.path.realpath(base) in map(os.path.realpath, chain):
                raise InputError(
                    f"{BASE_KEY} forms a cycle: {' -> '.join((*chain, base))}. "
                    f"Remove one of these {BASE_KEY} lines."
                )
    return bases


def _locate(name: str, beside: str) -> str:
    """Find `name` relative to the file `beside`, or else among the installed configs."""
    if is_remote(name):
        return name
    if is_remote(beside):
        scheme, _, rest = beside.partition("://")  # urljoin ignores schemes that it does not know
        return scheme + urljoin(f"http://{rest}", name).removeprefix("http")
    portable = Path(name.replace("\\", "/")).as_posix()
    folder = os.path.dirname(beside)
    nearby = [os.path.join(folder, os.path.expanduser(spelling)) for spelling in (name, portable)]
    installed = installed_configs() / portable.removeprefix("configs/")
    for path in (*nearby, str(installed)):
        if os.path.exists(path):
            return path
    raise InputError(f"There is no config file {nearby[0]}.{_suggest_files(nearby[0], portable)}")


def _suggest_files(path: str, name: str) -> str:
    neighbours = {file.name: file for file in Path(path).parent.glob("*.y*ml")}
    root = installed_configs()
    installed = sorted(file.relative_to(root).as_posix() for file in root.rglob("*.yaml"))
    return (
        did_you_mean(Path(path).name, neighbours)
        or did_you_mean(name.removeprefix("configs/"), installed)
        or (f" These come with Hookline: {', '.join(installed)}." if installed else "")
    )


def _locate_import(name: str, config: str) -> str:
    """Return the absolute path of a `.py` file found only beside the config, or else `name`."""
    if not name.endswith(".py") or os.path.exists(name):
        return name
    beside = os.path.join(os.path.dirname(config), name.replace("\\", "/"))
    return os.path.abspath(beside) if os.path.isfile(beside) else name
