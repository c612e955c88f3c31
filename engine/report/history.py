"""Reads `metrics.json`, including files that restarts, crashes or editors have changed."""

import json
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..utils import read_text

_MAX_KEY_SETS = 32  # keeps reading linear in time when all lines have different keys


@dataclass
class Series:
    """One metric's values, in the order of the file.

    Attributes:
        launches: for each value, the number of rewinds before it.
        abandoned: marks the values whose iterations a later launch repeated.
    """

    iterations: np.ndarray
    values: np.ndarray
    launches: np.ndarray
    abandoned: np.ndarray

    def last(self) -> tuple[int, float] | None:
        """The iteration and value of the newest point that is not abandoned."""
        kept = np.flatnonzero(~self.abandoned)
        return (int(self.iterations[kept[-1]]), float(self.values[kept[-1]])) if len(kept) else None


@dataclass
class History:
    """The contents of a `metrics.json`.

    Attributes:
        rewinds: the iterations to which the file goes back.
        damaged_lines: the numbers of the lines that could not be read completely.
    """

    series: dict[str, Series] = field(default_factory=dict)
    rewinds: list[int] = field(default_factory=list)
    damaged_lines: list[int] = field(default_factory=list)


def read_history(path: str) -> History:
    """Read every number in the JSON lines at `path`. Other values are left out."""
    history = History()
    # Lines with the same keys share a table of doubles, so a line costs one call and few bytes.
    tables: dict[tuple[str, ...], array[float]] = defaultdict(lambda: array("d"))
    newest: dict[tuple[str, ...], float] = {}  # for each set of keys, since the last rewind
    for number, record in json_lines(path, history.damaged_lines):
        if not is_iteration(record.get("iteration")):
            history.damaged_lines.append(number)
            continue
        if _goes_back(newest, record):
            history.rewinds.append(int(record["iteration"]))
            newest.clear()
        newest[tuple(record)] = record["iteration"]
        if len(newest) > _MAX_KEY_SETS:
            del newest[min(newest, key=newest.__getitem__)]
        position = [number, len(history.rewinds)]
        try:
            tables[tuple(record)].fromlist([*position, *record.values()])
        except TypeError:
            numbers = dict(numbers_in(record))
            tables[tuple(numbers)].fromlist([*position, *numbers.values()])
    history.series = _split_by_metric(tables, history.rewinds)
    return history


def json_lines(path: str, damaged_lines: list[int]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object in the file, with its line number. Other lines are added to `damaged_lines`."""
    # A crash can cut a line in the middle of a character.
    for number, line in enumerate(read_text(path, errors="replace").split("\n"), 1):
        record = _parse(line)
        if record is None and line.strip():
            damaged_lines.append(number)
            # A restart appends its first record to the line that the crash truncated.
            record = _parse(line[line.rfind('{"') :])
        if record is not None:
            yield number, record


def numbers_in(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    """The numbers and numeric strings in nested dicts, named by their keys joined with slashes."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from numbers_in(value, f"{prefix}{key}/")
            continue
        with suppress(TypeError, ValueError):
            yield f"{prefix}{key}", float(value)


def is_iteration(value: object) -> bool:
    """Whether `value` is a whole number. A data frame may have converted it to a float."""
    return isinstance(value, int) or (isinstance(value, float) and value.is_integer())


def _parse(line: str) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _goes_back(newest: dict[tuple[str, ...], float], record: dict[str, Any]) -> bool:
    """Whether one of the record's metrics was already logged at its iteration or later.

    An earlier iteration alone is no rewind: Detectron2 writes an evaluation after newer losses.
    """
    iteration = record["iteration"]
    if max(newest.values(), default=-np.inf) < iteration:
        return False
    return any(at >= iteration and len(record.keys() & keys) > 1 for keys, at in newest.items())


def _split_by_metric(
    tables: Mapping[tuple[str, ...], "array[float]"], rewinds: list[int]
) -> dict[str, Series]:
    pieces = defaultdict(list)
    for names, table in tables.items():
        if table:
            lines, launches, *columns = np.frombuffer(table).reshape(-1, len(names) + 2).T
            by_name = dict(zip(names, columns, strict=True))
            iterations = by_name.pop("iteration")
            for name, values in by_name.items():
                pieces[name].append((lines, launches, iterations, values))

    # A launch's values count up to the earliest iteration to which any later launch went back.
    counts_below = np.minimum.accumulate([np.inf, *reversed(rewinds)])[::-1]
    series = {}
    for name, parts in pieces.items():
        lines, launches, iterations, values = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(lines, kind="stable")
        launch_of = launches[order].astype(np.int32)
        abandoned = iterations[order] >= counts_below[launch_of]
        series[name] = Series(iterations[order], values[order], launch_of, abandoned)
    return series
