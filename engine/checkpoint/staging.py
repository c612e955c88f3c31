"""Joining shards into a temporary file, so that rank 0 never holds the whole state in memory."""

import collections
import mmap
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from engine.parallel.shard_gather import Path, ShardedContent, bytes_of, put
from engine.utils.file_io import PARTIAL_SUFFIX, is_remote, report_write_errors

_ALIGNMENT = 64


class StagedContent:
    """On rank 0, a checkpoint's content whose joined tensors are mapped from a file beside `path`.

    `torch.save` can then write them like any others. The constructor receives the shards that the
    other ranks `send`. It takes them all even if the disk is full, and leaves the error to `open`.
    """

    def __init__(self, shards: ShardedContent, path: str) -> None:
        self._content, self._path = shards.rest, path
        self._file: Any = None
        self._mapping: mmap.mmap | None = None
        self._error: OSError | None = None
        tensors = shards.receive()
        try:
            self._stage(tensors)
        except OSError as error:
            self._error = error
            collections.deque(tensors, maxlen=0)

    def _stage(self, tensors: Iterator[tuple[Path, torch.Tensor]]) -> None:
        folder = tempfile.gettempdir() if is_remote(self._path) else os.path.dirname(self._path)
        os.makedirs(folder, exist_ok=True)
        self._file = file = tempfile.NamedTemporaryFile(  # noqa: SIM115  (`close` ends it)
            prefix=".", suffix=PARTIAL_SUFFIX, dir=folder
        )
        places = {}
        for place, tensor in tensors:
            places[place] = file.tell(), tensor.dtype, tensor.shape
            file.write(bytes_of(tensor).numpy().data)
            file.write(bytes(-tensor.nbytes % _ALIGNMENT))
            del tensor  # before the next one is allocated
        file.flush()
        if places:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            for place, (at, dtype, shape) in places.items():
                flat = torch.frombuffer(self._mapping, dtype=dtype, count=shape.numel(), offset=at)
                put(self._content, place, flat.view(shape))

    def open(self) -> dict[str, Any]:
        """Return the content. Its tensors take memory once they are read, until `release`."""
        with report_write_errors(self._path):
            if self._error:
                raise self._error
        return self._content

    def release(self) -> None:
        """Free the memory of the tensors that have been read. They can be read again."""
        if self._mapping:
            self._mapping.madvise(mmap.MADV_DONTNEED)

    def one_by_one(self, tensors: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield the items of `tensors`, and free each one's memory afterwards."""
        for item in tensors.items():
            yield item
            self.release()

    def close(self) -> None:
        """Delete the file. The mapping ends with the last tensor."""
        self._content, self._mapping = {}, None
        if self._file:
            with suppress(OSError):  # a full disk fails the flush again
                self._file.close()
