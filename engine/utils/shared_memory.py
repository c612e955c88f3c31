"""Memory that all ranks of a one-machine job can read and write."""

import ctypes
import mmap
import os
import secrets
from contextlib import ExitStack

import torch.distributed as dist

from engine import comm

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


def shared_memory(size: int, group: dist.ProcessGroup | None = None) -> mmap.mmap | None:
    """`size` zeroed bytes, shared by the ranks of `group` (all, by default). All must call this.

    The memory has no name in any file system, so not even `kill -9` can leave it behind. Every
    rank gets None if one cannot reach it: it is on another machine, memory is short, or this is
    not Linux. `HOOKLINE_SHARED_MEMORY=0` in the environment also says None.
    """
    owner = 0 if group is None else dist.get_global_rank(group, 0)
    memory = None
    with ExitStack() as cleanup:
        offer = _offer(size, cleanup) if comm.get_rank() == owner else None
        offer = comm.broadcast(offer, owner, group)
        if offer is not None and os.environ.get("HOOKLINE_SHARED_MEMORY") != "0":
            memory = _accept(*offer, size)
        return memory if all(comm.all_gather(memory is not None, group)) else None


def _offer(size: int, cleanup: ExitStack) -> tuple[str, str] | None:
    name = f"hookline-{secrets.token_hex(8)}"
    try:
        descriptor = _nameless_file(name)
        cleanup.callback(os.close, descriptor)
        os.posix_fallocate(descriptor, 0, size)  # fail now, rather than with SIGBUS later
    except (AttributeError, OSError):
        return None
    return f"/proc/{os.getpid()}/fd/{descriptor}", name


def _nameless_file(label: str) -> int:
    """`os.memfd_create`, which a Python that was built for old systems lacks, as conda's may."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def _accept(path: str, name: str, size: int) -> mmap.mmap | None:
    try:
        if name not in os.readlink(path):  # on another machine, the path is a stranger's
            return None
        with open(path, "r+b") as file:
            return mmap.mmap(file.fileno(), size)
    except OSError:
        return None
