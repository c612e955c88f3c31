"""A barrier for the ranks of one machine. It takes microseconds, where gloo's takes hundreds."""

import contextlib
import ctypes
import mmap
import os
import time

import psutil
import torch
import torch.distributed as dist

from engine import comm
from engine.utils.shared_memory import shared_memory

_SEMAPHORE_BYTES = 128  # room for any libc's sem_t, on a cache line of its own
_POLL_SECONDS = 0.002  # how long a rank that has its own core spins before it sleeps
_LIVENESS_SECONDS = 0.2  # how often a sleeping rank checks that its peer is alive


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


class SharedMemoryBarrier:
    """A barrier after which every rank can read what the others wrote before it.

    Each ordered pair of ranks has a POSIX semaphore in shared memory. Plain flags would do on
    x86, but semaphores order memory on every processor, and a rank can sleep on them.
    """

    @classmethod
    def create(cls, group: dist.ProcessGroup) -> "SharedMemoryBarrier | None":
        """Return a barrier for `group`, or None if it shares no memory. It is a collective."""
        memory = shared_memory(group.size() ** 2 * _SEMAPHORE_BYTES, group)
        return None if memory is None else cls(memory, group)

    def __init__(self, memory: mmap.mmap, group: dist.ProcessGroup) -> None:
        self._memory = memory
        self._libc = ctypes.CDLL(None)
        self._timeout = _timeout_of(group)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))

        def semaphore(sender: int, receiver: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(base + (sender * group.size() + receiver) * _SEMAPHORE_BYTES)

        me = group.rank()
        peers = [peer for peer in range(group.size()) if peer != me]
        self._outgoing = [semaphore(me, peer) for peer in peers]
        for outgoing in self._outgoing:
            self._libc.sem_init(outgoing, 1, 0)  # 1: shared between processes

        members = comm.all_gather((comm.get_rank(), os.getpid(), os.sched_getaffinity(0)), group)
        ranks, pids, cores = zip(*members, strict=True)
        self._incoming = [(semaphore(p, me), ranks[p], psutil.Process(pids[p])) for p in peers]
        self.polls = group.size() <= len(set().union(*cores))

    def wait(self) -> None:
        """Return once every rank has called this.

        Raises:
            DistError: a rank has died, or did not arrive within the process group's timeout.
        """
        for semaphore in self._outgoing:
            self._libc.sem_post(semaphore)
        for semaphore, rank, process in self._incoming:
            if not self._poll(semaphore):
                self._sleep(semaphore, rank, process)

    def _poll(self, semaphore: ctypes.c_void_p) -> bool:
        deadline = time.perf_counter() + _POLL_SECONDS
        while self._libc.sem_trywait(semaphore):
            if not self.polls or time.perf_counter() > deadline:
                return False
            os.sched_yield()
        return True

    def _sleep(self, semaphore: ctypes.c_void_p, rank: int, process: psutil.Process) -> None:
        deadline = time.monotonic() + self._timeout
        while not self._timed_wait(semaphore):
            if not _is_alive(process):
                if self._poll(semaphore):  # it posted just before it exited normally
                    return
                raise dist.DistError(f"Rank {rank} ended while this rank was waiting for it.")
            if time.monotonic() > deadline:
                raise dist.DistError(f"Rank {rank} did not arrive within {self._timeout:.0f} s.")

    def _timed_wait(self, semaphore: ctypes.c_void_p) -> bool:
        wake = _Timespec(*divmod(time.time_ns() + int(_LIVENESS_SECONDS * 1e9), 10**9))
        return self._libc.sem_timedwait(semaphore, ctypes.byref(wake)) == 0


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _timeout_of(group: dist.ProcessGroup) -> float:
    """Return the timeout of the group's collectives in seconds. torch has no public getter."""
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
