"""Finding the layout of a model that the user has distributed with DTensor."""

from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from engine import comm
from engine.mesh import Mesh
from engine.utils import InputError

from ..shards import is_dtensor, is_nested_shard


def has_fsdp(model: nn.Module) -> bool:
    """Return whether `fully_shard` has been applied to any part of `model`."""
    return any(isinstance(module, FSDPModule) for module in model.modules())


def mesh_of(model: nn.Module) -> Mesh:
    """Return the mesh whose `model` dimension has the ranks that split layers. No collective."""
    parameters: list[Any] = [p for p in model.parameters() if is_dtensor(p)]
    is_sharded, world, groups = has_fsdp(model), comm.get_world_size(), []
    for mesh, placements in dict.fromkeys((p.device_mesh, p.placements) for p in parameters):
        ranks = _splitting_ranks(mesh, placements, is_sharded)
        if ranks.numel() == 1 and mesh.size() == world:
            return Mesh()  # FSDP gives each rank its own samples, even if experts are split
        if ranks.numel() > 1 and ranks.tolist() not in groups:
            groups.append(ranks.tolist())
    if not groups:
        return Mesh()
    found = Mesh(len(groups[0]), shard_size=0 if is_sharded else 1)
    if groups != [list(found.model_ranks)] or world % found.model_size:
        raise InputError(
            f"The model's layers are split over the ranks {groups}. Tensor parallelism needs a "
            "one-dimensional mesh of consecutive ranks, such as init_device_mesh's last dimension."
        )
    return found


def _splitting_ranks(mesh: DeviceMesh, placements: Any, is_sharded: bool) -> torch.Tensor:
    """Return the part of a parameter's `mesh` that has this rank, without FSDP's dimensions.

    Those come first: perhaps one that replicates, and then one that shards.
    """
    sharding = [index for index, each in enumerate(placements) if not each.is_replicate()]
    of_fsdp = min(sharding, default=mesh.ndim - 1) + 1 if is_sharded else 0
    if any(map(is_nested_shard, placements[of_fsdp:])):
        raise InputError(
            f"The model has a weight with the placements {placements}, whose part on each rank is "
            "not one block, so it cannot be saved. Use FusedColwiseParallel for that layer."
        )
    return mesh.mesh[tuple((mesh.get_coordinate() or [])[:of_fsdp])]


def is_split(parameter: Any, mesh: Mesh) -> bool:
    """Return whether `parameter` is a `DTensor` over the ranks that get the same samples."""
    return set(mesh.model_ranks) <= set(ranks_of(parameter))


def ranks_of(tensor: Any) -> list[int]:
    """Return the ranks of a `DTensor`'s mesh, and none for a plain tensor."""
    return tensor.device_mesh.mesh.flatten().tolist() if is_dtensor(tensor) else []
