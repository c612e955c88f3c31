"""Reads a task's placement from SLURM, and requeues the job at its time limit."""

import os
import re
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

from engine.utils import InputError

_FIRST_PSEUDO_STEP = 0xFFFFFFF0  # the ids of salloc's shell and the like, which are not srun steps
_PORTS = range(20000, 32000)  # below Linux's ephemeral ports


def first_node_name(node_list: str) -> str:
    """Return the first name in a node list: `gpu08` for `gpu[08-10,12],login`."""
    # `scontrol show hostnames` does this too, but a job's container may not have scontrol.
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


@dataclass(frozen=True)
class Step:
    """This task's place in the job step that `srun` started."""

    task: int
    node: int
    local_id: int
    task_counts: list[int]
    first_node: str

    @property
    def has_task_per_gpu(self) -> bool:
        return max(self.task_counts) > 1

    def url(self) -> str:
        """Return the rendezvous URL. Concurrent jobs and steps get different ports."""
        number = int(os.environ["SLURM_JOB_ID"]) + 1009 * int(os.environ["SLURM_STEP_ID"])
        port = os.environ.get("MASTER_PORT") or _PORTS[number % len(_PORTS)]
        return f"tcp://{os.environ.get('MASTER_ADDR') or self._address()}:{port}"

    def _address(self) -> str:
        if len(self.task_counts) == 1:
            return "127.0.0.1"
        # SLURM's NodeAddr works even where the node's name does not resolve.
        known = re.search(r"NodeAddr=(\S+)", _scontrol("show", "node", self.first_node).stdout)
        address = known[1] if known else self.first_node
        try:
            socket.getaddrinfo(address, None)
        except OSError:
            raise InputError(
                f"The name of the job's first node, {address}, does not resolve. Export "
                "MASTER_ADDR with that node's address."
            ) from None
        return address


def current_step() -> Step | None:
    """Return this process's job step if it has several tasks, or else None.

    A batch script has `SLURM_PROCID` and `SLURM_NTASKS` too, but is a single process.
    """
    env = os.environ
    step_id = env.get("SLURM_STEP_ID", "")
    if not step_id.isdigit() or int(step_id) >= _FIRST_PSEUDO_STEP:
        return None
    counts = _task_counts()
    if sum(counts) == 1:
        return None
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST") or "localhost"
    return Step(
        task=int(env["SLURM_PROCID"]),
        node=int(env.get("SLURM_NODEID", 0)),
        local_id=int(env.get("SLURM_LOCALID", 0)),
        task_counts=counts,
        first_node=first_node_name(nodes),
    )


def cores_on_node() -> int | None:
    """Return the cores that `--cpus-per-task` grants to this node's tasks, or None if unset."""
    per_task = os.environ.get("SLURM_CPUS_PER_TASK")
    if not per_task:
        return None
    counts, node = _task_counts(), int(os.environ.get("SLURM_NODEID", 0))
    return int(per_task) * counts[min(node, len(counts) - 1)]


def _task_counts() -> list[int]:
    """Return the number of tasks on each node, which SLURM writes like `2(x3),1`."""
    names = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS")
    text = next(filter(None, map(os.environ.get, names)), "1")
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]


def requeue_after_time_limit(exit_code: object) -> None:
    """Requeue the job if its time limit stopped it.

    SIGUSR1 is assumed to be the warning from `--signal=USR1@N`. SIGTERM can also come
    from `scancel`, so it counts only if SLURM says that the time is up.
    """
    job = os.environ.get("SLURM_JOB_ID")
    if not job or exit_code not in (128 + signal.SIGUSR1, 128 + signal.SIGTERM):
        return
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # an array's own id would requeue all of its tasks
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if exit_code == 128 + signal.SIGTERM:
        state = _scontrol("show", "job", job).stdout
        if not re.search(r"JobState=TIMEOUT|Reason=TimeLimit", state):
            return
    sys.stdout.flush()
    print(f"Requeueing SLURM job {job}.", file=sys.stderr, flush=True)
    answer = _scontrol("requeue", job)
    if answer.returncode > 0:
        print(f"That failed ({answer.stderr.strip()}). Submit it with --resume.", file=sys.stderr)


def _scontrol(*arguments: str) -> subprocess.CompletedProcess[str]:
    command = ["scontrol", *arguments]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))
