"""The layout of the ranks: which of them get different samples, and which get the same."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from engine import comm


@dataclass(frozen=True)
class Mesh:
    """The ranks as a grid with a `data` and a `model` dimension. Each strategy has one.

    Attributes:
        model_size: how many consecutive ranks get the same samples. It divides the world size.
    """

    model_size: int = 1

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

    def device_mesh(self, device_type: str) -> DeviceMesh:
        """Create torch's mesh for this layout. All ranks must call this."""
        # A dimension of size 1 would still create a process group for each rank.
        sizes = {"data": self.data_size, "model": self.model_size}
        names = ("data", "model") if self.model_size > 1 else ("data",)
        return init_device_mesh(device_type, tuple(sizes[n] for n in names), mesh_dim_names=names)

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Make the samplers and loaders that are built in the block use this mesh."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)


# The signatures of the samplers and the loader builders are Detectron2's, and take no mesh.
_current: ContextVar[Mesh] = ContextVar("mesh")


def current_mesh() -> Mesh:
    """Return the mesh of the enclosing `as_current`. By default, each rank has its own samples."""
    return _current.get(Mesh())
