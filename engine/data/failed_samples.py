"""Adds to an exception the index and the file of the sample that failed to load."""

import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sized
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset, get_worker_info

from engine.utils.notes import add_note, notes_of
from engine.utils.registry import is_built_in

from .datasets import DatasetFromList

_PREFIX = "(while loading "


def note_sample(error: BaseException, dataset: Any, index: Any, sample: Any = None) -> None:
    """Name sample `index` of `dataset`. `sample` is its value, if only its mapping failed."""
    has_entries = isinstance(index, int) and isinstance(dataset, Sized)
    entries = [sample, *(_entries(dataset, index) if has_entries else [])]
    file = vars(error)["sample_file"] = next(filter(None, map(_file_in, entries)), None)
    name = "a sample" if index is None else f"sample {index}"
    _add(error, f"{_PREFIX}{name}, from {file})" if file else f"{_PREFIX}{name})")


def noted_file(error: BaseException, dataset: Any, index: Any) -> str | None:
    """Name sample `index`, unless `error` names its sample already. Returns the file, if any."""
    if "sample_file" not in vars(error):
        note_sample(error, dataset, index)
    return (file := vars(error)["sample_file"]) and os.fspath(file)


def note_batch(error: BaseException, indices: list[int], doing: str = "loading") -> None:
    """Name the samples of a batch that is fetched or collated in one call."""
    _add(error, f"(while {doing} the batch of samples {', '.join(map(str, indices))})")


def is_from_loading(error: BaseException) -> bool:
    """Return whether `error` says that samples failed to load. A worker's notes are in its text."""
    return any(_PREFIX in text for text in (str(error), *notes_of(error)))


def note_sample_in_traceback(error: BaseException) -> None:
    """Name the sample of the outermost `__getitem__` that `error` has passed through."""
    if any(note.startswith("(while ") for note in notes_of(error)):
        return
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if code.co_name == "__getitem__" and code.co_argcount >= 2:
            dataset, index = map(frame.f_locals.get, code.co_varnames[:2])
            if isinstance(dataset, Sized) and isinstance(index, Integral):
                return note_sample(error, dataset, int(index))


def file_of(dataset: Any, index: Any) -> str | None:
    """Return the file of sample `index`, which this loads, if it or the data set names one."""
    has_entries = isinstance(index, int) and isinstance(dataset, Sized)
    entries = [dataset[index], *_entries(dataset, index)] if has_entries else []
    return next((os.fspath(file) for file in map(_file_in, entries) if file), None)


def _add(error: BaseException, note: str) -> None:
    add_note(error, note)
    if sys.version_info < (3, 11) and get_worker_info():  # its traceback leaves the notes out
        print(f"{type(error).__name__} in a loader worker {note}", file=sys.stderr)


def _entries(dataset: Any, index: int) -> Iterator[Any]:
    """Yield the sample's entry in each list that the data set keeps, such as one of paths."""
    if not 0 <= index < len(dataset):
        return
    if isinstance(dataset, Subset):
        yield from _entries(dataset.dataset, int(dataset.indices[index]))
    elif isinstance(dataset, ConcatDataset):
        for part, start in zip(dataset.datasets, [0, *dataset.cumulative_sizes], strict=False):
            yield from _entries(part, index - start)
    else:
        for entries in getattr(dataset, "__dict__", {}).values():
            is_list = isinstance(entries, list | tuple | DatasetFromList) or (
                isinstance(entries, np.ndarray) and entries.ndim
            )
            is_list = is_list or (isinstance(entries, Dataset) and is_built_in(type(entries)))
            if is_list and len(entries) == len(dataset):
                yield entries[index]


def _file_in(entry: Any) -> Any:
    """Return the first existing file that `entry` is or holds."""
    values = entry.values() if isinstance(entry, Mapping) else entry
    for value in values if isinstance(entry, Mapping | list | tuple) else [entry]:
        if isinstance(value, str | os.PathLike) and os.path.isfile(value):
            return value
    return None
