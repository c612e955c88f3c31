"""Checksums of batches and indices, which are the same in every process."""

import itertools
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

from engine.utils.containers import attributes_of
from engine.utils.layouts import is_strided

_DEEPEST, _MOST_PARTS = 8, 10_000
_BY_SIZE = {1: torch.uint8, 2: torch.int16}


def digest(value: Any) -> int:
    """Return a checksum of the numbers and the text in nested `value`."""
    return zlib.crc32(repr(part_digests(value)).encode())


def part_digests(value: Any) -> list[int]:
    """Return a checksum for each tensor, array or list of numbers in nested `value`."""
    return [zlib.crc32(part) for part in itertools.islice(_parts(value, _DEEPEST), _MOST_PARTS)]


def _parts(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        if _is_readable(value):
            # NumPy lacks some types, such as bfloat16.
            bits = value.detach().resolve_conj().view(_BY_SIZE.get(value.itemsize, value.dtype))
            yield bits.numpy().tobytes()
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, str | Number | range) or _is_flat(value):
        yield ascii(value).encode()
    elif hasattr(type(value), "__array_interface__"):  # an array, or an image of Pillow's
        array = np.asarray(value)
        yield from _parts(array.tolist(), depth - 1) if array.dtype.hasobject else [array.tobytes()]
    elif depth > 0:
        if not isinstance(value, list | tuple | deque | Mapping):
            value, depth = attributes_of(value), depth - 2  # objects may form cycles
        if isinstance(value, Mapping):  # its order may come from a set, which differs by process
            value = [value[key] for key in sorted(value, key=str)]
        for item in value:
            yield from _parts(item, depth - 1)


def _is_flat(value: Any) -> bool:
    return type(value) in (list, tuple) and {*map(type, value)} <= {int, float, str}


def _is_readable(tensor: torch.Tensor) -> bool:
    """A device is never read, since that would wait for it. A fake tensor has no values."""
    is_real = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_real and is_strided(tensor) and tensor.is_cpu
