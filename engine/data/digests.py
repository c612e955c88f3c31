"""Checksums of batches and indices, which are the same in every process."""

import zlib
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import torch

_DEEPEST = 8


def digest(value: Any) -> int:
    """Return a checksum of the numbers and the text in nested `value`."""
    return zlib.crc32(repr(part_digests(value)).encode())


def part_digests(value: Any) -> list[int]:
    """Return a checksum for each tensor, array or list of numbers in nested `value`."""
    return [zlib.crc32(part) for part in _parts(value, _DEEPEST)]


def _parts(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        # A device is never read, since that would wait for it.
        if value.is_cpu and value.layout == torch.strided and not value.is_nested:
            flat = value.detach().resolve_conj().reshape(-1)
            yield flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, str | Number | range) or _is_flat(value):
        yield ascii(value).encode()
    elif hasattr(type(value), "__array_interface__"):  # an array, or an image of Pillow's
        array = np.asarray(value)
        yield from _parts(array.tolist(), depth - 1) if array.dtype.hasobject else [array.tobytes()]
    elif depth > 0:
        if not isinstance(value, list | tuple | Mapping):
            value = getattr(value, "__dict__", ())
        if isinstance(value, Mapping):  # its order may come from a set, which differs by process
            value = [value[key] for key in sorted(value, key=str)]
        for item in value:
            yield from _parts(item, depth - 1)


def _is_flat(value: Any) -> bool:
    return type(value) in (list, tuple) and {*map(type, value)} <= {int, float, str}
