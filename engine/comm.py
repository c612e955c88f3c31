"""Ranks, groups and collectives. Everything here also works in a single process."""

import io
import operator
import pickle
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import Parameter

__all__ = [
    "all_gather",
    "broadcast",
    "create_local_process_group",
    "gather",
    "get_local_process_group",
    "get_local_rank",
    "get_local_size",
    "get_rank",
    "get_world_size",
    "is_main_process",
    "reduce_dict",
    "shared_random_seed",
    "synchronize",
]

T = TypeVar("T")

# Each entry records its default group, since a program may destroy that and create another.
_groups: dict[str, tuple[Any, Any]] = {}
_disabled = False
_timeout: timedelta | None = None


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def _known_group(name: str) -> dist.ProcessGroup | None:
    world, group = _groups.get(name, (None, None))
    return group if _is_distributed() and world is dist.group.WORLD else None


def get_world_size() -> int:
    """Return the number of ranks in the job."""
    return dist.get_world_size() if _is_distributed() else 1


def get_rank() -> int:
    """Return this process's index in the job."""
    return dist.get_rank() if _is_distributed() else 0


def is_main_process() -> bool:
    """Return whether this is rank 0."""
    return get_rank() == 0


def create_local_process_group(num_workers_per_machine: int | None = None) -> None:
    """Group the ranks by machine. Every rank must call this; `launch` already does.

    Args:
        num_workers_per_machine: the ranks on each machine. None groups them by host name.
    """
    if num_workers_per_machine is None:
        group_by_machine(socket.gethostname())
    elif get_world_size() % num_workers_per_machine:
        raise ValueError(
            f"{get_world_size()} ranks do not fill machines of {num_workers_per_machine} ranks."
        )
    else:
        group_by_machine(get_rank() // num_workers_per_machine)


def group_by_machine(machine: object) -> None:
    """Create the local group from the ranks that pass the same `machine`."""
    if not _is_distributed():
        return
    members: dict[object, list[int]] = {}
    for rank, name in enumerate(all_gather(machine)):
        members.setdefault(name, []).append(rank)
    group, _ = dist.new_subgroups_by_enumeration(list(members.values()), _timeout)
    _groups["local"] = (dist.group.WORLD, group)
    if dist.get_backend() == "nccl":
        group, _ = dist.new_subgroups_by_enumeration(list(members.values()), _timeout, "gloo")
    _groups["local control"] = (dist.group.WORLD, group)


def get_local_process_group() -> dist.ProcessGroup:
    """Return the group of the ranks on this machine."""
    group = _known_group("local")
    if group is None:
        raise RuntimeError(
            "There is no local process group. Start the job with engine.launch, or call "
            "comm.create_local_process_group() on every rank after init_process_group."
        )
    return group


if not TYPE_CHECKING:  # mypy would accept any name in this module

    def __getattr__(name: str) -> dist.ProcessGroup | None:
        if name == "_LOCAL_PROCESS_GROUP":  # Detectron2's projects read this
            return _known_group("local")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def get_local_rank() -> int:
    """Return this process's index among the ranks on its machine."""
    return dist.get_rank(get_local_process_group()) if get_world_size() > 1 else 0


def get_local_size() -> int:
    """Return the number of ranks on this machine."""
    return dist.get_world_size(get_local_process_group()) if get_world_size() > 1 else 1


def set_timeout(timeout: timedelta) -> None:
    """Set the timeout of groups created later. In torch they do not inherit the default group's."""
    global _timeout
    _timeout = timeout


def apply_timeout(group: Any) -> None:
    """Give the job's timeout to a group that torch has created with its default one."""
    if _timeout and dist.get_backend() != "fake":
        group.set_timeout(_timeout)


def new_group(ranks: list[int] | None = None, backend: str | None = None) -> Any:
    """Call `dist.new_group` with the job's timeout."""
    return dist.new_group(ranks, _timeout, "fake" if dist.get_backend() == "fake" else backend)


def control_group() -> dist.ProcessGroup:
    """Return the gloo group for Python objects, which keeps them apart from GPUs and gradients."""
    if _disabled:
        raise RuntimeError("The run has failed on this rank, so it cannot start a collective.")
    group = _known_group("control")
    if group is None:
        group = new_group(backend="gloo")
        _groups["control"] = (dist.group.WORLD, group)
    return group


def _group_for_objects(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """Return the gloo equivalent of a built-in `group`. NCCL would copy the bytes to a GPU."""
    if group is None or group is dist.group.WORLD:
        return control_group()
    return _groups["local control"][1] if group is _known_group("local") else group


@contextmanager
def collectives_disabled() -> Iterator[None]:
    """Within the block, this module's collectives raise instead of waiting for the other ranks."""
    global _disabled
    before, _disabled = _disabled, True
    try:
        yield
    finally:
        _disabled = before


def synchronize() -> None:
    """Wait until every rank has called this."""
    if get_world_size() > 1:
        dist.barrier(control_group())


def all_gather(data: T, group: dist.ProcessGroup | None = None) -> list[T]:
    """Return every rank's `data`, in rank order.

    It may be anything that pickles. Its CUDA tensors arrive on the receiver's current GPU.
    """
    if get_world_size() == 1:
        return [data]
    group = _group_for_objects(group)
    gathered: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(gathered, _ViaHost.wrap(data), group)
    return list(map(_ViaHost.unwrap, gathered))


def gather(data: T, dst: int = 0, group: dist.ProcessGroup | None = None) -> list[T]:
    """Like `all_gather`, but only rank `dst` gets the list; the others get an empty one."""
    if get_world_size() == 1:
        return [data]
    group = _group_for_objects(group)
    gathered: list[Any] = [None] * dist.get_world_size(group) if get_rank() == dst else []
    dist.gather_object(_ViaHost.wrap(data), gathered or None, dst, group)
    return gathered


def broadcast(data: T, src: int = 0, group: dist.ProcessGroup | None = None) -> T:
    """Return rank `src`'s `data` on every rank."""
    if get_world_size() == 1:
        return data
    box = [_ViaHost.wrap(data)]
    dist.broadcast_object_list(box, src, _group_for_objects(group))
    return _ViaHost.unwrap(box[0])


def shared_random_seed() -> int:
    """Return the same number from NumPy's generator on all ranks. All must call this."""
    return broadcast(int(np.random.randint(2**31)))


def reduce_dict(
    input_dict: Mapping[str, torch.Tensor], average: bool = True
) -> Mapping[str, torch.Tensor]:
    """Average (or sum) scalar tensors over the ranks, key by key. Every rank gets the result."""
    if get_world_size() == 1 or not input_dict:
        return input_dict
    names = sorted(input_dict)
    values = torch.stack([input_dict[name].detach() for name in names])
    needs_gloo = values.is_cpu and dist.get_backend() == "nccl"
    dist.all_reduce(values, group=control_group() if needs_gloo else None)
    return dict(zip(names, values / get_world_size() if average else values, strict=True))


def pickle_via_host(data: object) -> bytes:
    """`pickle.dumps`, but CUDA tensors load onto the current GPU, whichever they came from.

    torch would load each onto its original GPU, which opens a CUDA context on another rank's.
    """
    stream = io.BytesIO()
    _HostPickler(stream).dump(data)
    return stream.getvalue()


class _HostPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A parameter pickles its `data`, which comes through here. Only torch's own names are used,
        # since checkpoints hold such pickles too.
        if isinstance(value, torch.Tensor) and value.is_cuda and not isinstance(value, Parameter):
            to_gpu, on_host = operator.methodcaller("cuda"), value.detach().cpu()
            return to_gpu, (on_host,), value.requires_grad, None, None, torch.Tensor.requires_grad_
        return NotImplemented


@dataclass
class _ViaHost:
    """Makes torch's object collectives use `pickle_via_host`. It unpickles as its `data`."""

    data: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (pickle_via_host(self.data),)

    @staticmethod
    def wrap(data: Any) -> Any:
        return _ViaHost(data) if torch.cuda.is_initialized() else data

    @staticmethod
    def unwrap(sent: Any) -> Any:
        return sent.data if isinstance(sent, _ViaHost) else sent
