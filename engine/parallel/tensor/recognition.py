"""Finding the layout of a model that the user has distributed with DTensor."""

from typing import Any

from torch import nn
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
    layouts = {(p.device_mesh, p.placements) for p in parameters}
    is_sharded, world = has_fsdp(model), comm.get_world_size()
    size, splitting = world, set()
    for mesh, placements in layouts:
        # FSDP puts its dimensions first: perhaps one that replicates, and then one that shards.
        shards = [index for index, each in enumerate(placements) if not each.is_replicate()]
        first = min(shards, default=mesh.ndim - 1) + 1 if is_sharded else 0
        size = min(size, world // mesh.mesh.shape[:first].numel())
        if any(map(is_nested_shard, placements[first:])):
            raise InputError(
                f"The model has a weight with the placements {placements}, whose part on each rank "
                "is not one block, so it cannot be saved. Use FusedColwiseParallel for that layer."
            )
        coordinate = mesh.get_coordinate() or []
        if (ranks := mesh.mesh[tuple(coordinate[:first])]).numel() > 1:
            splitting.add((mesh.ndim - first, *ranks.flatten().tolist()))
    if size == 1 or not splitting:  # each rank has its own samples, as with expert parallelism
        return Mesh()
    found = Mesh(len(next(iter(splitting))) - 1)
    if splitting != {(1, *found.model_ranks)} or world % found.model_size:
        raise InputError(
            f"The model's layers are split over the ranks {[list(r) for _, *r in splitting]}. "
            "Tensor parallelism needs a one-dimensional mesh of consecutive ranks, such as the "
            "last dimension of init_device_mesh."
        )
    return found


def is_split(parameter: Any, mesh: Mesh) -> bool:
    """Return whether `parameter` is a `DTensor` over the ranks that get the same samples."""
    return is_dtensor(parameter) and set(mesh.model_ranks) <= set(
        parameter.device_mesh.mesh.flatten().tolist()
    )
