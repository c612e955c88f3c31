"""Divides a machine's CPU cores among its ranks, for their threads and loader workers."""

import os
import socket
from collections import Counter
from fractions import Fraction

import torch

from engine import comm
from engine.utils.devices import available_cores

from . import slurm

_SHARE_VARIABLE = "HOOKLINE_CORE_SHARE"


def share_cores() -> None:
    """Compute this rank's share, and limit torch's threads to it. All ranks must call this.

    Each core is divided among the ranks that may run on it, whichever launcher started them.
    """
    host = socket.gethostname()
    own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(available_cores())
    places = comm.all_gather([(host, core) for core in own])
    users = Counter(place for of_one_rank in places for place in of_one_rank)
    os.environ[_SHARE_VARIABLE] = str(int(sum(Fraction(1, users[host, core]) for core in own)))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(min(cores_per_rank(), torch.get_num_threads()), 1))


def cores_per_rank() -> int:
    """Return this rank's number of whole cores, which may be 0. It starts no collective."""
    ranks, step = comm.get_local_size(), slurm.current_step()
    share = int(os.environ.get(_SHARE_VARIABLE, available_cores() // ranks))
    granted = slurm.cores_on_node()
    if granted is None:
        return share
    # With one rank per task, a rank gets all of its task's cores, even if SLURM does not bind it.
    return min(granted // ranks, available_cores() if step and step.has_task_per_gpu else share)
