"""A checksum of a map-style data set that reads none of its samples."""

from typing import Any

import numpy as np
import torch

from .digests import digest
from .object_state import attributes_of, parts_of

_ITEMS = 16


def fingerprint(dataset: Any) -> int:
    """Return a checksum of the settings of `dataset`, and of a few items of each of its lists."""
    values: list[Any] = []
    for part in parts_of(dataset, with_arrays=True).values():
        is_dense = isinstance(part, torch.Tensor) and part.layout == torch.strided
        if isinstance(part, np.ndarray) or (is_dense and not part.is_nested):
            values += _some_items(part.reshape(-1) if part.ndim == 0 else part)
        elif type(part) in (list, tuple, range):
            values += _some_items(part)
        elif isinstance(part, dict):
            values += _some_items([each for each in part.values() if isinstance(each, int | str)])
        else:
            values += [v for v in attributes_of(part).values() if isinstance(v, int | str)]
    return digest(values)


def _some_items(items: Any) -> list[Any]:
    picked = [items[index] for index in range(0, len(items), len(items) // _ITEMS + 1)]
    is_data = (int, float, str, dict, list, tuple, np.generic, np.ndarray, torch.Tensor)
    return [len(items), *(each for each in picked if isinstance(each, is_data))]
