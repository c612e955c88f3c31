"""Putting together the shards that the ranks hold of one checkpoint's content."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from engine import comm
from engine.parallel.shards import as_shard, is_dtensor, is_shard
from engine.utils import report_progress, to_device

Path = tuple[Any, ...]  # the keys that lead to a value in nested dicts


class Piece(NamedTuple):
    """Where one rank's shard belongs."""

    path: Path
    whole_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: torch.dtype


class SpreadContent:
    """A checkpoint's content with its shards taken out. All ranks must construct it together.

    Attributes:
        rest: on rank 0, all but the sharded tensors.
        pieces: on rank 0, what each rank supplies. Of equal shards, the lowest rank's counts.
        own: what this rank supplies.
    """

    def __init__(self, content: dict[str, Any]) -> None:
        self.own: dict[Piece, torch.Tensor] = {}
        self._small: dict[Path, Any] = {}  # such as step counts, which travel as objects
        self.rest = self._take_out(content, ())
        self.pieces: list[list[Piece]] = []
        supplied: set[Any] = set()
        for pieces, small in comm.gather((list(self.own), to_device(self._small, "cpu"))):
            self.pieces.append([piece for piece in pieces if piece not in supplied])
            for path in small.keys() - supplied:
                put(self.rest, path, small[path])
            supplied.update(pieces, small)
        wanted: list[Any] = [None]
        dist.scatter_object_list(wanted, self.pieces or None, 0, comm.control_group())
        self.own = {piece: self.own[piece] for piece in wanted[0]}

    def _take_out(self, value: Any, path: Path) -> Any:
        if is_dtensor(value):
            value = as_shard(value)
        if is_shard(value):
            shape, values = value["whole_shape"], value["values"]
            if not shape:
                self._small[path] = values
            elif not math.prod(shape):
                self._small[path] = values.new_empty(shape)
            elif values.numel():
                piece = Piece(path, shape, value["offsets"], tuple(values.shape), values.dtype)
                self.own[piece] = values
            return None
        if not isinstance(value, dict):
            return value
        rest = copy.copy(value)  # with a state dict's _metadata
        rest.update({key: self._take_out(item, (*path, key)) for key, item in value.items()})
        return rest

    def filled_with(self, make: Callable[[Piece], Any]) -> dict[str, Any]:
        """On rank 0: the content, with what `make` returns in the place of each sharded tensor."""
        for path, piece in {piece.path: piece for _, piece in self._supplies()}.items():
            put(self.rest, path, make(piece))
        return self.rest

    def join(self) -> dict[str, Any]:
        """On rank 0, the whole content in host memory. No device holds more than it did."""
        group = comm.control_group()
        if not comm.is_main_process():
            for values in self.own.values():
                dist.send(_bytes_of(values.cpu().contiguous()), 0, group)
                report_progress()
            return {}
        content = self.filled_with(lambda piece: torch.empty(piece.whole_shape, dtype=piece.dtype))
        for rank, piece in self._supplies():
            values = torch.empty(piece.sizes, dtype=piece.dtype) if rank else self.own[piece]
            if rank:
                dist.recv(_bytes_of(values), rank, group)
            part_of(get(content, piece.path), piece.offsets, piece.sizes).copy_(values)
            report_progress()
        return content

    def _supplies(self) -> Iterator[tuple[int, Piece]]:
        return ((rank, piece) for rank, pieces in enumerate(self.pieces) for piece in pieces)


def get(content: Any, path: Path) -> Any:
    """The value at `path`."""
    for key in path:
        content = content[key]
    return content


def put(content: dict[Any, Any], path: Path, value: Any) -> None:
    """Set the value at `path`, adding the dicts on the way that only other ranks had."""
    for key in path[:-1]:
        content = content.setdefault(key, {})
    content[path[-1]] = value


def part_of(whole: torch.Tensor, offsets: Any, sizes: Any) -> torch.Tensor:
    """A view of the part of `whole` that has these `sizes` and starts at `offsets`."""
    return whole[tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))]


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8)
