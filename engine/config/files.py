"""Finds and reads a config file and its `_BASE_` files."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from ..utils import InputError, did_you_mean, read_text
from ..utils.file_io import is_remote
from ..utils.launch_record import FoundFile, read_as_at_first_launch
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
    return _parse(_read(os.fspath(path), beside=""), (), ConfigSize())


def config_paths(name: str) -> list[str]:
    """Return the paths of the bases of a file that `read_layers` accepts, and then its own."""
    path, text = _read(name, beside="")
    bases = [base for base, _ in _pop_bases(parse_yaml(text, path), (path,))]
    return [*(each for base in bases for each in config_paths(base)), path]


def read_saved_config(path: str) -> dict[str, Any]:
    """Return a file that `CfgNode.dump` wrote, as plain values whose keys are not checked."""
    settings = parse_yaml(read_text(path, max_bytes=MAX_BYTES), path)
    with errors_at(path):
        return infer_types(settings)


def _read(name: str, beside: str) -> FoundFile:
    """Find and read a file. A restarted job gets the file that its first launch got."""

    def find_and_read() -> FoundFile:
        path = _locate(name, beside)
        if path.endswith(".py"):
            raise InputError(
                f"{path} is Python, but a config is a YAML file; Detectron2's LazyConfig is not "
                "supported. Name Python files in the config's IMPORTS."
            )
        return path, read_text(path, max_bytes=MAX_BYTES)

    return read_as_at_first_launch([name, beside], find_and_read)


def _parse(file: FoundFile, including: tuple[str, ...], size: ConfigSize) -> list[LocatedDict]:
    path, text = file
    settings = parse_yaml(text, path, size)
    chain = (*including, path)
    layers = [layer for base in _pop_bases(settings, chain) for layer in _parse(base, chain, size)]
    if "IMPORTS" in settings and not is_remote(path):
        with errors_at(settings.locations["IMPORTS"]):
            names = coerce(KEYS["IMPORTS"], settings["IMPORTS"])
        settings["IMPORTS"] = [_locate_import(name, path) for name in names]
    return [*layers, settings]


def _pop_bases(settings: LocatedDict, chain: tuple[str, ...]) -> Iterator[FoundFile]:
    """Read the bases one at a time, so that none is read once a limit is passed."""
    if BASE_KEY not in settings:
        return
    with errors_at(settings.locations[BASE_KEY]):
        for name in coerce(Key(BASE_KEY, (), items=str), settings.pop(BASE_KEY)):
            path, text = _read(name, beside=chain[-1])
            if os.path.realpath(path) in map(os.path.realpath, chain):
                raise InputError(
                    f"{BASE_KEY} forms a cycle: {' -> '.join((*chain, path))}. "
                    f"Remove one of these {BASE_KEY} lines."
                )
            yield path, text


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
