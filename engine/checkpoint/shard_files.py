"""Reads and writes shards with `torch.distributed.checkpoint`, which is slow to import."""

import os
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from engine.parallel.shard_gather import Path, ShardInfo
from engine.parallel.shards import StoredTensor, view_of
from engine.utils import InputError, report_progress

METADATA = ".metadata"


def key_of(path: Path) -> str:
    """Return the key in torch's files of the tensor at `path`."""
    return ".".join(map(str, path))


class _SavePlanner(dcp.DefaultSavePlanner):
    """Saves shards as they are, so that a stage's or an optimizer's need not be DTensors."""

    def __init__(self, own: Mapping[ShardInfo, torch.Tensor]) -> None:
        super().__init__(flatten_state_dict=False)
        self._own = {key_of(info.path): (info, values) for info, values in own.items()}

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, (info, _) in self._own.items():
            chunk = dcp.ChunkStorageMetadata(torch.Size(info.offsets), torch.Size(info.sizes))
            data = TensorWriteData(
                chunk, TensorProperties(info.dtype), torch.Size(info.whole_shape)
            )
            index = MetadataIndex(key, info.offsets)
            items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: dcp.WriteItem) -> torch.Tensor:
        report_progress()
        return self._own[write_item.index.fqn][1]


def write_shards(
    own: Mapping[ShardInfo, torch.Tensor], folder: str, group: dist.ProcessGroup
) -> None:
    """Write all ranks' shards, which are in host memory. If one rank fails, all raise OSError."""
    # Copying ahead would make this thread start CUDA on the machine's first GPU.
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
    try:
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(own), process_group=group)
    except dcp.CheckpointException as error:
        rank, (cause, _) = next(iter(error.failures.items()))
        raise OSError(f"rank {rank} could not write its shards ({cause})") from None


class _MetadataUnpickler(pickle.Unpickler):
    """Allows only the metadata's own classes. torch's loader would run any code in the file."""

    def find_class(self, module: str, name: str) -> Any:
        allowed = module in (f"{dcp.__name__}.metadata", f"{dcp.__name__}.filesystem", "torch")
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return lambda *parts: os.path.join(*parts)
        if (module, name) == ("torch.serialization", "_get_layout"):
            return lambda _: torch.strided
        found = super().find_class(module, name) if allowed and "." not in name else None
        is_record = isinstance(found, type) and hasattr(found, "__dataclass_fields__")
        is_value = found is torch.Size or isinstance(found, torch.dtype)
        if is_record or is_value or (found and name == "_MEM_FORMAT_ENCODING"):
            return found
        raise InputError(f"A sharded checkpoint's metadata names {module}.{name}, and is refused.")


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, target: torch.Tensor) -> None:
        super().__init__()
        self._target = target

    def resolve_tensor(self, read_item: dcp.ReadItem) -> torch.Tensor:
        return view_of(self._target, read_item.dest_offsets, read_item.lengths)


class _ShardReader(StoredTensor):
    def __init__(self, reader: dcp.FileSystemReader, key: str, description: Any) -> None:
        self._reader, self._key, self._description = reader, key, description
        self.shape = description.size

    def read(self, offsets: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
        part = torch.empty(tuple(sizes), dtype=self._description.properties.dtype)
        if part.numel():
            chunk = dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
            items = create_read_items_for_chunk_list(self._key, self._description, [chunk])
            self._reader.read_data(dcp.LoadPlan(items), _LoadPlanner(part)).wait()
        return part


def open_shards(folder: str) -> dict[str, StoredTensor]:
    """Return the tensors in `folder` by key. Any part can be read, however they were sharded."""
    with open(os.path.join(folder, METADATA), "rb") as file:
        metadata = _MetadataUnpickler(file).load()
    reader = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(metadata, True)
    return {k: _ShardReader(reader, k, each) for k, each in metadata.state_dict_metadata.items()}
