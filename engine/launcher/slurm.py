"""Finding one's place in a SLURM job, and requeueing the job at its time limit."""

import itertools
import os
import re
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass

from engine.utils import InputError

_FIRST_PSEUDO_STEP = 0xFFFFFFF0  # the ids of salloc's shell and the like, which are no srun steps
_PORTS = range(20000, 32000)  # below those that Linux hands out to outgoing connections


def expand_node_list(text: str) -> list[str]:
    """The names in a list such as `gpu[08-10,12],login`, in order."""
    names = []
    for pattern in re.findall(r"(?:\[[^\]]*\]|[^,\[])+", text):
        # Splitting on brackets leaves the plain text at the even places.
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [_numbers(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
        names += ["".join(parts) for parts in itertools.product(*choices)]
    return names


def _numbers(ranges: str) -> list[str]:
    numbers = []
    for span in ranges.split(","):
        first, _, last = span.partition("-")
        numbers += [str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1)]
    return numbers


def expand_task_counts(text: str) -> list[int]:
    """The tasks on each node, from a list such as `2(x3),1`."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", text)
    return [int(count) for count, repeats in groups for _ in range(int(repeats or 1))]


@dataclass(frozen=True)
class Step:
    """This task's place in the job step that `srun` started."""

    task: int
    node: int
    local_id: int
    task_counts: list[int]
    first_node: str

    @property
    def tasks(self) -> int:
        return sum(self.task_counts)

    @property
    def has_task_per_gpu(self) -> bool:
        return max(self.task_counts) > 1

    def url(self) -> str:
        """Where the tasks meet. Jobs and steps that run at the same time get different ports."""
        number = int(os.environ["SLURM_JOB_ID"]) + 1009 * int(os.environ["SLURM_STEP_ID"])
        port = os.environ.get("MASTER_PORT") or _PORTS[number % len(_PORTS)]
        return f"tcp://{os.environ.get('MASTER_ADDR') or self._address()}:{port}"

    def _address(self) -> str:
        if len(self.task_counts) == 1:
            return "127.0.0.1"
        # SLURM's own address for a node holds where its name does not resolve.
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
    """The step of several tasks that this process is one of, if there is one.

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
        first_node=expand_node_list(nodes)[0],
    )


def cores_on_node() -> int | None:
    """The cores that `--cpus-per-task` grants to this node's tasks together, if it was given."""
    per_task = os.environ.get("SLURM_CPUS_PER_TASK")
    if not per_task:
        return None
    counts, node = _task_counts(), int(os.environ.get("SLURM_NODEID", 0))
    return int(per_task) * counts[min(node, len(counts) - 1)]


def _task_counts() -> list[int]:
    env = os.environ
    return expand_task_counts(
        env.get("SLURM_STEP_TASKS_PER_NODE")
        or env.get("SLURM_TASKS_PER_NODE")
        or env.get("SLURM_NTASKS", "1")
    )


def requeue_after_time_limit(exit_code: object) -> None:
    """Put the job back in the queue if its time limit is what stopped it.

    SIGUSR1 is taken for the warning that `--signal=USR1@N` asks for. SIGTERM may as well come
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
