"""Collects the shards of one checkpoint from all ranks."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from engine import comm
from engine.utils import report_progress, to_device

from .shards import as_shard, is_dtensor, is_shard, view_of

Path = tuple[Any, ...]  # the keys that lead to a value in nested dicts


class ShardInfo(NamedTuple):
    """The location of one rank's shard in the checkpoint."""

    path: Path
    whole_shape: tuple[int, ...]
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    dtype: torch.dtype


class ShardedContent:
    """A checkpoint's content, split from its shards. All ranks must construct it together.

    Attributes:
        rest: on rank 0, everything except the sharded tensors.
        infos_by_rank: on rank 0, each rank's shards. A replicated one belongs to its lowest rank.
        own: the shards that this rank saves.
    """

    def __init__(self, content: dict[str, Any]) -> None:
        self.own: dict[ShardInfo, torch.Tensor] = {}
        self._small: dict[Path, Any] = {}  # such as step counts, which are sent as objects
        self.rest = self._extract_shards(content, ())
        self.infos_by_rank: list[list[ShardInfo]] = []
        seen: set[Any] = set()
        shapes: dict[Path, Any] = {}  # the lowest rank's, since replicas may resize a buffer
        order: dict[Path, int] = {}  # in which `receive` takes the tensors
        for infos, small in comm.gather((list(self.own), to_device(self._small, "cpu"))):
            for path in small.keys() - shapes.keys():
                put(self.rest, path, small[path])
            shapes = dict.fromkeys(small) | {i.path: i.whole_shape for i in infos} | shapes
            fitting = [info for info in infos if info.whole_shape == shapes[info.path]]
            fitting.sort(key=lambda info: order.setdefault(info.path, len(order)))
            self.infos_by_rank.append([info for info in fitting if info not in seen])
            seen.update(infos)
        assigned: list[Any] = [None]
        dist.scatter_object_list(assigned, self.infos_by_rank or None, 0, comm.control_group())
        self.own = {info: self.own[info] for info in assigned[0]}

    def _extract_shards(self, value: Any, path: Path) -> Any:
        if is_dtensor(value):
            value = as_shard(value)
        if is_shard(value):
            shape, values = value["whole_shape"], value["values"]
            if not shape:
                self._small[path] = values
            elif not math.prod(shape):
                self._small[path] = values.new_empty(shape)
            elif values.numel():
                info = ShardInfo(path, shape, value["offsets"], tuple(values.shape), values.dtype)
                self.own[info] = values
            return None
        if not isinstance(value, dict):
            return value
        rest = copy.copy(value)  # with a state dict's _metadata
        rest.update({key: self._extract_shards(item, (*path, key)) for key, item in value.items()})
        return rest

    def filled_with(self, make: Callable[[ShardInfo], Any]) -> dict[str, Any]:
        """On rank 0, return the content with `make(info)` in place of each sharded tensor."""
        for path, info in {info.path: info for _, info in self._ranks_and_infos()}.items():
            put(self.rest, path, make(info))
        return self.rest

    def gather(self) -> dict[str, Any]:
        """Gather the whole content in rank 0's host memory. All ranks must call this."""
        if not comm.is_main_process():
            self.send()
            return {}
        for path, tensor in self.receive():
            put(self.rest, path, tensor)
        return self.rest

    def send(self) -> None:
        """Send this rank's shards to rank 0, which calls `receive`. This takes no device memory."""
        for values in self.own.values():
            dist.send(bytes_of(values.cpu().contiguous()), 0, comm.control_group())
            report_progress()

    def receive(self) -> Iterator[tuple[Path, torch.Tensor]]:
        """On rank 0, yield each sharded tensor whole and on the host, one at a time."""
        by_path = defaultdict(list)
        for rank, info in self._ranks_and_infos():
            by_path[info.path].append((rank, info))
        for path, parts in by_path.items():
            yield path, self._joined(parts)

    def _joined(self, parts: list[tuple[int, ShardInfo]]) -> torch.Tensor:
        whole = torch.empty(parts[0][1].whole_shape, dtype=parts[0][1].dtype)
        for rank, info in parts:
            part = view_of(whole, info.offsets, info.sizes)
            values = part.contiguous() if rank else self.own[info]
            if rank:
                dist.recv(bytes_of(values), rank, comm.control_group())
            part.copy_(values)
            report_progress()
        return whole

    def _ranks_and_infos(self) -> Iterator[tuple[int, ShardInfo]]:
        return ((rank, info) for rank, infos in enumerate(self.infos_by_rank) for info in infos)


def put(content: dict[Any, Any], path: Path, value: Any) -> None:
    """Set the value at `path`, creating any dicts that only other ranks had."""
    for key in path[:-1]:
        content = content.setdefault(key, {})
    content[path[-1]] = value


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the bytes of a contiguous `tensor`."""
    return tensor.view(-1).view(torch.uint8)
