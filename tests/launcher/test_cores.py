"""Each rank's share of the cores, as `NUM_WORKERS -1` sees it on a machine with GPUs."""

import os
import socket

import pytest

from engine import comm, launch
from engine.config import get_cfg
from engine.data import build_train_loader
from engine.launcher.cores import share_cores
from tests.runs import Job

SCRIPT = f"""
import os, sys
from {__name__} import launch_on
if __name__ in ("__main__", "__mp_main__"):
    first, count = map(int, sys.argv[1:3])
    os.sched_getaffinity = lambda _: set(range(first, first + count))
if __name__ == "__main__":
    launch_on(int(sys.argv[3]))
"""


def workers():
    cfg = get_cfg()
    cfg.MODEL.DEVICE = "cuda"
    return build_train_loader(cfg, dataset=list(range(64))).num_workers


def print_workers():
    print(f"workers: {comm.gather(workers())}")


def launch_on(ranks):
    launch(print_workers, ranks, device="cpu")


def task(number, **variables):
    """The environment of one of two tasks that srun has started on one node."""
    step = {"JOB_ID": 7, "STEP_ID": 0, "STEP_TASKS_PER_NODE": 2, "NODEID": 0}
    step |= {"PROCID": number, "LOCALID": number, **variables}
    return {f"SLURM_{name}": str(value) for name, value in step.items()}


def batch_script(**variables):
    return {f"SLURM_{name}": str(value) for name, value in {"JOB_ID": 7, **variables}.items()}


# For each launcher: its first core, its number of cores, its ranks, and its environment.
CASES = {
    "tasks bound to their own cores": (
        [(0, 6, 1, task(0, CPUS_PER_TASK=6)), (6, 6, 1, task(1, CPUS_PER_TASK=6))],
        [5, 5],
    ),
    "tasks bound to unequal cores, without --cpus-per-task": (
        [(0, 4, 1, task(0)), (4, 7, 1, task(1))],
        [3, 6],
    ),
    "tasks that may run anywhere": (
        [(0, 64, 1, task(0, CPUS_PER_TASK=4)), (0, 64, 1, task(1, CPUS_PER_TASK=4))],
        [3, 3],
    ),
    "a batch script without srun": (
        [(0, 8, 2, batch_script(TASKS_PER_NODE=2, CPUS_PER_TASK=4))],
        [3, 3],
    ),
}


def workers_as_one_of(launchers):
    first, count, _, variables = launchers[comm.get_rank() % len(launchers)]
    os.environ.update(variables)
    os.sched_getaffinity = lambda _: set(range(first, first + count))
    share_cores()
    return workers()


@pytest.mark.parametrize("case", CASES)
def test_a_rank_starts_a_worker_for_each_of_its_spare_cores(case, run_ranks):
    launchers, expected = CASES[case]
    assert run_ranks(workers_as_one_of, 2, launchers) == expected


@pytest.mark.slow
def test_so_do_the_ranks_that_two_tasks_launch(tmp_path):
    launchers, expected = CASES["tasks bound to unequal cores, without --cpus-per-task"]
    (script := tmp_path / "script.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = {"MASTER_PORT": str(free.getsockname()[1])}
    jobs = [Job([script, *numbers], variables | port) for *numbers, variables in launchers]
    with jobs[0], jobs[1]:
        assert f"workers: {expected}" in jobs[0].finish()
        jobs[1].finish()
