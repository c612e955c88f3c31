"""Reads a run folder of Hookline or Detectron2. Any of its files may be missing or damaged."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml

from ..config.differences import flatten
from ..utils import InputError, PathManager, read_text
from ..utils.file_io import is_remote, list_folder
from ..utils.urls import redact_urls
from .history import History, is_iteration, json_lines, read_history


@dataclass
class Run:
    """The contents of a run folder.

    Attributes:
        restarts: the iteration from which each restart continued, and a description.
        incidents: the records of `incidents.json`.
        config: the settings by dotted key.
        notes: what could not be read.
    """

    name: str
    path: str
    history: History = field(default_factory=History)
    restarts: list[tuple[int, str]] = field(default_factory=list)
    incidents: list[dict[str, Any]] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_runs(paths: Sequence[str]) -> list[Run]:
    """Read each run once. A path names a run's folder, or its metrics file under any name."""
    given = {_absolute(path): path for path in map(os.fspath, paths)}
    if not given:
        raise InputError("A report needs at least one run folder.")
    files = [_find_files(path) for path in given.values()]
    runs = list(map(Run, _short_names(list(given)), given.values()))
    for run, its_files in zip(runs, files, strict=True):
        _read_files(run, its_files)
        _redact(run)
    return runs


def _absolute(path: str) -> str:
    return path.rstrip("/") if is_remote(path) else os.path.abspath(path)


def _short_names(paths: list[str]) -> list[str]:
    """The shortest suffix of each path that distinguishes it from the others."""
    parts = [path.removesuffix("/metrics.json").split("/") for path in paths]

    def shortest(own: list[str]) -> list[str]:
        for length in range(1, len(own)):
            if sum(other[-length:] == own[-length:] for other in parts) == 1:
                return own[-length:]
        return own

    return ["/".join(shortest(own)) for own in parts]


def _files_in(folder: str) -> dict[str, str]:
    paths = {name: os.path.join(folder, name) for name in READERS}
    return {name: path for name, path in paths.items() if PathManager.isfile(path)}


def _find_files(path: str) -> dict[str, str]:
    if PathManager.isfile(path):
        if not path.lower().endswith((".json", ".jsonl")):
            raise InputError(f"{path} is not a run. Name a run's folder, or its metrics.json.")
        files = _files_in(os.path.dirname(path))
        return files if path in files.values() else files | {"metrics.json": path}
    if files := _files_in(path):
        return files
    if not PathManager.isdir(path):
        raise InputError(f"There is no folder {path}. Name a run's OUTPUT_DIR.")
    inside = [os.path.join(path, name) for name in list_folder(path)]
    runs = [folder for folder in inside if _files_in(folder)]
    advice = f"Name the runs inside it: {' '.join(runs)}" if runs else "Name a run's OUTPUT_DIR."
    raise InputError(f"{path} is not a run folder: it has none of {', '.join(READERS)}. {advice}")


def _read_files(run: Run, files: dict[str, str]) -> None:
    for name, path in files.items():
        try:
            READERS[name](run, path)
        except (OSError, ValueError, OverflowError, RecursionError, yaml.YAMLError) as error:
            run.notes.append(f"{name} was left out: {' '.join(str(error).split())}")
    if "metrics.json" not in files:
        run.notes.append("There is no metrics.json, so there are no curves.")
    run.restarts.sort()


def _redact(run: Run) -> None:
    """The files of version 0.1 and of Detectron2 have whole URLs."""
    series = run.history.series
    # In a metric's name, only the data set's own name shows where its URL ends.
    for dataset in run.results:
        series = {n.replace(dataset, redact_urls(dataset)): each for n, each in series.items()}
    run.history.series = redact_urls(series)
    for name in ("name", "path", "incidents", "results", "config", "notes"):
        setattr(run, name, redact_urls(getattr(run, name)))


def _note_damage(run: Run, name: str, lines: list[int]) -> None:
    if lines:
        others = f" and {len(set(lines)) - 1} more" if len(set(lines)) > 1 else ""
        run.notes.append(
            f"{name}: skipped line {min(lines)}{others}. Each line must be a complete JSON object "
            "with an iteration."
        )


def _read_metrics(run: Run, path: str) -> None:
    run.history = read_history(path)
    run.restarts += [(iteration, "restarted from here") for iteration in run.history.rewinds]
    _note_damage(run, "metrics.json", run.history.damaged_lines)
    if not run.history.series and not run.history.damaged_lines:
        run.notes.append("metrics.json has no values yet.")


def _read_launches(run: Run, path: str) -> None:
    damaged: list[int] = []
    for number, launch in json_lines(path, damaged):
        if not is_iteration(launch.get("iteration")):
            damaged.append(number)
        elif launch.get("resumed"):
            details = [f"{key} {launch[key]}" for key in ("time", "world_size") if key in launch]
            description = ", ".join(["resumed", *details]).replace("_", " ")
            run.restarts.append((int(launch["iteration"]), description))
    _note_damage(run, "launches.json", damaged)


def _read_incidents(run: Run, path: str) -> None:
    damaged: list[int] = []
    for number, incident in json_lines(path, damaged):
        if is_iteration(incident.get("iteration")):
            run.incidents.append(incident | {"iteration": int(incident["iteration"])})
        else:
            damaged.append(number)
    _note_damage(run, "incidents.json", damaged)


def _read_results(run: Run, path: str) -> None:
    run.results = _mapping(json.loads(read_text(path)))


class _PlainDataLoader(yaml.SafeLoader):
    """Reads a tagged value, such as `!!python/object`, as the plain data that follows the tag."""

    def construct_plain(self, node: Any) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return node.value or node.tag.rpartition(":")[2]


_PlainDataLoader.add_multi_constructor("", lambda loader, _, node: loader.construct_plain(node))


def _read_config(run: Run, path: str) -> None:
    run.config = flatten(_mapping(yaml.load(read_text(path), _PlainDataLoader)))


def _mapping(content: object) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise ValueError("it is not a mapping of keys to values.")
    return dict(content)


READERS = {
    "metrics.json": _read_metrics,
    "launches.json": _read_launches,
    "incidents.json": _read_incidents,
    "results.json": _read_results,
    "config.yaml": _read_config,
}
