"""Distinguishes the restart of a job from a new job."""

import os

_RESTART_COUNTS = ("HOOKLINE_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


def restart_counts() -> list[str]:
    """Return how often Hookline's launcher, torchrun and SLURM have each restarted this job."""
    return [os.environ.get(name) or "0" for name in _RESTART_COUNTS]


def is_restart() -> bool:
    """Return whether a launcher or a scheduler has restarted this job."""
    return any(count != "0" for count in restart_counts())


def job_id() -> str:
    """Return an id that all restarts of this job share, or `""` if it cannot be restarted."""
    if slurm := os.environ.get("SLURM_JOB_ID"):
        return f"slurm-{slurm}"
    if torchrun := os.environ.get("TORCHELASTIC_RUN_ID"):
        return f"torchrun-{os.getppid() if torchrun == 'none' else torchrun}"
    return os.environ.get("HOOKLINE_JOB_ID", "")
