"""What a rank knows of the machines of a job with `--min-machines`."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from engine import comm

MACHINES_VARIABLE = "HOOKLINE_MACHINES"

Change = tuple[int, Sequence[int]]
"""The number of a restart, and the machines that the job has had since."""


class Machines(NamedTuple):
    """The launcher passes this to its ranks.

    Attributes:
        job: unlike `job_id()`, it is another one after a requeue by SLURM.
        minimum: the fewest machines that the job runs on.
        ranks: how many each machine has, whether it is present or not.
        changes: all since the job's first launch, the earliest first.
    """

    job: str
    minimum: int
    ranks: Sequence[int]
    changes: Sequence[Change]


def job_machines() -> Machines | None:
    """Return None unless this is a rank of a job with `--min-machines`."""
    text = os.environ.get(MACHINES_VARIABLE)
    return Machines(*json.loads(text)) if text else None


def world_sizes() -> list[int]:
    """Return each number of ranks that this job may have, in ascending order."""
    if not (machines := job_machines()):
        return [comm.get_world_size()]
    first, *others = machines.ranks
    choices = {(1, first)}  # machines and their ranks, always with machine 0
    for ranks in others:
        choices |= {(count + 1, size + ranks) for count, size in choices}
    return sorted({size for count, size in choices if count >= machines.minimum})
