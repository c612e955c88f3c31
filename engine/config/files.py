"""Finds a config file and the files that it builds on."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from ..utils import InputError, did_you_mean, read_text
from ..utils.file_io import is_remote
from .keys import KEYS, Key
from .values import coerce
from .yaml_format import Section, parse_yaml

BASE_KEY = "_BASE_"


def installed_configs() -> Path:
    """The folder of the configs that come with Hookline, installed or in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def read_layers(path: str | os.PathLike) -> list[Section]:
    """The settings of a file's bases and then its own, in the order in which they apply."""
    return _read(_locate(os.fspath(path), beside=""), ())


def _read(path: str, including: tuple[str, ...]) -> list[Section]:
    if path.endswith(".py"):
        raise InputError(
            f"{path} is Python, but a config is a YAML file; Detectron2's LazyConfig is not "
            "supported. Name Python files in the config's IMPORTS."
        )
    settings = parse_yaml(read_text(path), path)
    chain = (*including, path)
    layers = [layer for base in _pop_bases(settings, chain) for layer in _read(base, chain)]
    if "IMPORTS" in settings and not is_remote(path):
        names = _names(settings, KEYS["IMPORTS"])
        settings["IMPORTS"] = [_locate_import(name, path) for name in names]
    return [*layers, settings]


def _pop_bases(settings: Section, chain: tuple[str, ...]) -> list[str]:
    if BASE_KEY not in settings:
        return []
    place = settings.places[BASE_KEY]
    names = _names(settings, Key(BASE_KEY, (), items=str))
    del settings[BASE_KEY]
    try:
        bases = [_locate(name, beside=chain[-1]) for name in names]
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
    for base in bases:
        if _identity(base) in map(_identity, chain):
            raise InputError(
                f"{place}: {BASE_KEY} forms a cycle: {' -> '.join((*chain, base))}. "
                f"Remove one of these {BASE_KEY} lines."
            )
    return bases


def _names(settings: Section, key: Key) -> Any:
    try:
        return coerce(key, settings[key.name])
    except InputError as error:
        raise InputError(f"{settings.places[key.name]}: {error}") from None


def _identity(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)


def _locate(name: str, beside: str) -> str:
    """The file `name`, relative to the file `beside`, or else among the installed configs."""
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
    raise InputError(f"There is no config file {nearby[0]}.{_offer_files(nearby[0], portable)}")


def _offer_files(path: str, name: str) -> str:
    neighbours = {file.name: file for file in Path(path).parent.glob("*.y*ml")}
    root = installed_configs()
    installed = sorted(file.relative_to(root).as_posix() for file in root.rglob("*.yaml"))
    return (
        did_you_mean(Path(path).name, neighbours)
        or did_you_mean(name.removeprefix("configs/"), installed)
        or (f" These come with Hookline: {', '.join(installed)}." if installed else "")
    )


def _locate_import(name: str, config: str) -> str:
    """`name`, or the absolute path of a `.py` file that is found only beside the config."""
    if not name.endswith(".py") or os.path.exists(name):
        return name
    beside = os.path.join(os.path.dirname(config), name.replace("\\", "/"))
    return os.path.abspath(beside) if os.path.isfile(beside) else name
