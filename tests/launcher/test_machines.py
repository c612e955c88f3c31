"""Jobs on several machines, each a network namespace with its own host name and its own disk."""

import os
import signal
import time
from contextlib import ExitStack

import pytest
import torch

from engine.utils.devices import available_cores
from tests.hosts import PORT, Hosts, can_make_hosts
from tests.runs import Run, assert_rising, assert_same_bits, with_hooks


class Cluster:
    """Two machines that run the same command. `run` is the run folder on machine 0's disk."""

    def __init__(self, hosts, jobs, gate):
        self.hosts, self.run, self.gate = hosts, Run(hosts.disk(0) / "run"), gate
        self._jobs = jobs

    def start(self, index, *words, url=f"tcp://node0:{PORT}", **options):
        machine = ("--num-machines", 2, "--machine-rank", min(index, 1), "--dist-url", url)
        pause = {"NAME": "Pause", "at": 25, "until": str(self.gate)}
        # The bits depend on the threads, and the reference's two ranks share one machine's cores.
        threads = max(min(available_cores() // 2, torch.get_num_threads()), 1)
        options["env"] = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        job = Run(self.hosts.mount_point / "run").start(
            *machine, *with_hooks(pause), *words, under=self.hosts.command(index), **options
        )
        return self._jobs.enter_context(job)

    def train_until_paused(self, *words):
        jobs = [self.start(index, *words) for index in range(2)]
        jobs[0].wait_until(self.is_paused)
        return jobs

    def is_paused(self):
        """Also the background save has ended, so a restart begins at iteration 20."""
        pointer = self.run.folder / "last_checkpoint"
        return self.run.iteration() == 24 and pointer.read_text() == "model_0000019.pth"

    def lose(self, index, job):
        """As in a power failure, the other machine gets no word of it."""
        self.hosts.set_connected(index, False)
        os.killpg(job.pid, signal.SIGKILL)
        job.finish(-signal.SIGKILL)
        self.gate.touch()


@pytest.fixture
def cluster(tmp_path):
    if not can_make_hosts():
        pytest.skip("needs root, iproute2 and namespaces")
    with Hosts(tmp_path, 3) as hosts, ExitStack() as jobs:
        yield Cluster(hosts, jobs, tmp_path / "gate")


@pytest.mark.parametrize("lost", [1, 0])
@pytest.mark.slow
def test_a_lost_machine_rejoins_and_the_run_ends_with_the_same_bits(cluster, unbroken, lost):
    jobs = cluster.train_until_paused("--max-restarts", 1)
    cluster.lose(lost, jobs[lost])
    cluster.hosts.set_connected(lost, True)
    jobs[lost] = cluster.start(lost, "--max-restarts", 1)
    for job in jobs:
        assert "Restarting (1 of 1)" in job.finish()
    assert cluster.run.starts() == [0, 20]
    assert_same_bits(cluster.run, unbroken(ranks=2))
    assert_rising(cluster.run)
    assert not Run(cluster.hosts.disk(1) / "run").checkpoints()


@pytest.mark.slow
def test_a_machine_that_vanished_while_the_other_was_idle_is_replaced(cluster, unbroken):
    first, second = cluster.train_until_paused("--max-restarts", 1)
    cluster.hosts.set_connected(1, False)
    os.killpg(second.pid, signal.SIGKILL)
    spare = cluster.start(2, "--max-restarts", 1)
    first.wait_until(lambda: len(cluster.run.starts()) == 2)
    cluster.gate.touch()
    assert "Machine 1 was lost, and has been started again" in spare.finish()
    first.finish()
    assert_same_bits(cluster.run, unbroken(ranks=2))


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "starts"), [(4, [0]), (40, [0, 20])])
def test_a_short_partition_is_waited_out_and_a_long_one_restarts(
    cluster, unbroken, seconds, starts
):
    jobs = cluster.train_until_paused("--max-restarts", 1, "WATCHDOG.TIMEOUT", 15)
    cluster.hosts.set_connected(1, False)
    cluster.gate.touch()
    time.sleep(seconds)
    cluster.hosts.set_connected(1, True)
    first, _ = [job.finish() for job in jobs]
    assert ("Rank 1: no answer" in first) == (len(starts) > 1)
    assert cluster.run.starts() == starts
    assert_same_bits(cluster.run, unbroken(ranks=2))


@pytest.mark.slow
def test_without_restarts_a_partition_ends_both_machines(cluster):
    jobs = cluster.train_until_paused("WATCHDOG.TIMEOUT", 10)
    cluster.hosts.set_connected(1, False)
    cluster.gate.touch()
    assert "Rank 1: no answer" in jobs[0].finish(1)
    assert "Lost the connection to machine 0" in jobs[1].finish(1)


@pytest.mark.slow
@pytest.mark.parametrize("late", [0, 1])
def test_a_late_machine_is_named_and_waited_for(cluster, unbroken, late):
    cluster.gate.touch()
    early = cluster.start(1 - late)
    assert any(f"for machine {late}" in line for line in early.stdout)
    cluster.start(late).finish()
    early.finish()
    assert_same_bits(cluster.run, unbroken(ranks=2))


@pytest.mark.slow
def test_a_second_machine_with_the_same_rank_is_refused_and_disturbs_nothing(cluster):
    jobs = cluster.train_until_paused()
    assert "--machine-rank 1 has already joined" in cluster.start(2).finish(2)
    cluster.gate.touch()
    for job in jobs:
        job.finish()


@pytest.mark.slow
def test_machines_meet_through_a_file_also_when_an_earlier_job_has_left_it(cluster, tmp_path):
    url = f"file://{tmp_path}/store"
    killed = [cluster.start(index, url=url) for index in range(2)]
    killed[0].wait_until(cluster.is_paused)
    for job in killed:
        os.killpg(job.pid, signal.SIGKILL)
    cluster.gate.touch()
    for job in [cluster.start(index, "--resume", url=url) for index in range(2)]:
        job.finish()
    assert cluster.run.starts() == [0, 20]


@pytest.mark.slow
def test_torchrun_on_two_machines_finds_the_interface_too(cluster, unbroken):
    cluster.gate.touch()
    torchrun = ["-m", "torch.distributed.run", "--nnodes=2", "--master-addr=node0"]
    for job in [cluster.start(i, before=[*torchrun, f"--node-rank={i}"]) for i in range(2)]:
        job.finish()
    assert_same_bits(cluster.run, unbroken(ranks=2))


@pytest.mark.slow
def test_machines_with_different_configs_are_both_refused(cluster):
    jobs = [cluster.start(index, "SOLVER.BASE_LR", index + 1) for index in range(2)]
    assert "".join(job.finish(2) for job in jobs).count("SOLVER.BASE_LR") == 1
