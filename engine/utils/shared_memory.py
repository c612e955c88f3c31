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
    """Allocate `size` zeroed bytes that the ranks of `group` (by default all) share.

    All of them must call this. The memory is anonymous, so it is freed even after `kill -9`.

    Returns:
        The memory, or None on every rank if any rank cannot map it: the job spans machines,
        memory is short, the system is not Linux, or `HOOKLINE_SHARED_MEMORY=0` is set.
    """
    owner = 0 if group is None else dist.get_global_rank(group, 0)
    memory = None
    with ExitStack() as cleanup:
        handle = _create(size, cleanup) if comm.get_rank() == owner else None
        handle = comm.broadcast(handle, owner, group)
        if handle is not None and os.environ.get("HOOKLINE_SHARED_MEMORY") != "0":
            memory = _attach(*handle, size)
        return memory if all(comm.all_gather(memory is not None, group)) else None


def _create(size: int, cleanup: ExitStack) -> tuple[str, str] | None:
    name = f"hookline-{secrets.token_hex(8)}"
    try:
        descriptor = _memfd_create(name)
        cleanup.callback(os.close, descriptor)
        os.posix_fallocate(descriptor, 0, size)  # fail now, rather than with SIGBUS later
    except (AttributeError, OSError):
        return None
    return f"/proc/{os.getpid()}/fd/{descriptor}", name


def _memfd_create(label: str) -> int:
    """Like `os.memfd_create`, which Pythons built for old systems, such as conda's, may lack."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def _attach(path: str, name: str, size: int) -> mmap.mmap | None:
    try:
        if name not in os.readlink(path):  # on another machine, the path is another process's file
            return None
        with open(path, "r+b") as file:
            return mmap.mmap(file.fileno(), size)
    except OSError:
        return None
