"""The layout of the ranks: which of them get different samples, and which get the same."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from engine import comm


@dataclass(frozen=True)
class Mesh:
    """The ranks as a grid with a `data` and a `model` dimension. Each strategy has one.

    Attributes:
        model_size: how many consecutive ranks get the same samples. It divides the world size.
        shard_size: how many ranks of the `data` dimension shard one copy of the weights; 0 for all.
    """

    model_size: int = 1
    shard_size: int = 0

    @property
    def data_size(self) -> int:
        """The number of shares into which each batch is split."""
        return comm.get_world_size() // self.model_size

    @property
    def data_rank(self) -> int:
        """The index of this rank's share."""
        return comm.get_rank() // self.model_size

    @property
    def model_rank(self) -> int:
        """This rank's index among the ranks that get the same share."""
        return comm.get_rank() % self.model_size

    @property
    def replicas(self) -> int:
        """The number of groups of `shard_size` along the `data` dimension."""
        return self.data_size // (self.shard_size or self.data_size)

    @property
    def model_ranks(self) -> range:
        """The ranks that get the same share as this one."""
        return range(self.data_rank * self.model_size, (self.data_rank + 1) * self.model_size)

    def device_mesh(self, device_type: str) -> DeviceMesh:
        """Create torch's mesh, with `data` divided into `replica` and `shard`. All ranks call this.

        Of these, `replica` and `model` are left out if their size is 1, since they would still
        create a process group for each rank.
        """
        shard = self.shard_size or self.data_size
        sizes = {"replica": self.replicas, "shard": shard, "model": self.model_size}
        sizes = {name: size for name, size in sizes.items() if size > 1 or name == "shard"}
        mesh = init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups() if mesh.ndim > 1 else ():
            comm.apply_timeout(group)
        return mesh

    def new_model_group(self, backend: str | None = None) -> ProcessGroup:
        """Create the group of `model_ranks`. All ranks must call this."""
        size = self.model_size
        members = [range(first, first + size) for first in range(0, comm.get_world_size(), size)]
        return [comm.new_group(list(ranks), backend) for ranks in members][self.data_rank]

    def new_data_group(self) -> ProcessGroup:
        """Create the group of the ranks with this `model_rank`. All ranks must call this."""
        size = self.model_size
        members = [range(first, comm.get_world_size(), size) for first in range(size)]
        return [comm.new_group(list(ranks)) for ranks in members][self.model_rank]

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Make the samplers and loaders that are built in the block use this mesh."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


def common_divisors(counts: Iterable[int]) -> str:
    """Return the group sizes that divide all of `counts`, as in "1, 2 or 4"."""
    common = math.gcd(*counts)
    *smaller, largest = (str(size) for size in range(1, common + 1) if common % size == 0)
    return f"{', '.join(smaller)} or {largest}" if smaller else largest


# The signatures of the samplers and the loader builders are Detectron2's, and take no mesh.
_current: ContextVar[Mesh] = ContextVar("mesh")


def current_mesh() -> Mesh:
    """Return the mesh of the enclosing `as_current`. By default, each rank has its own samples."""
    return _current.get(Mesh())
