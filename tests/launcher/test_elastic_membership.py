"""Jobs with --min-machines. In most, the machines are network namespaces with their own disks."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from engine import comm, default_argument_parser, launch, launch_from_args
from engine.hooks import CallbackHook
from engine.launcher import elastic_membership
from engine.launcher.rendezvous import StoreAddress, poll
from engine.utils import InputError
from engine.utils.signals import stop_signals
from tests.hosts import PORT, Hosts, can_make_hosts
from tests.runs import Run, assert_rising, fault, free_port, with_hooks
from tests.trainers import trainer_with

PLAIN = ("MODEL.ARGS.random", False, "TEST.EVAL_PERIOD", 0)  # no BatchNorm or dropout


def traced(folder):
    """The words of a run that records its samples, and waits at the iterations of its gates."""
    hooks = [{"NAME": "Nudge", "size": 0}]
    hooks += [{"NAME": "Pause", "at": at, "until": f"{folder}/gate{at}"} for at in (5, 15, 25)]
    return [*PLAIN, "MODEL.ARGS.trace", f"{folder}/trace", "HOOKS", json.dumps(hooks)]


def samples(folder):
    """The samples of each iteration. One that was made twice counts each of them once."""
    steps = {}
    for path in folder.glob("trace.*"):
        for iteration, rows in map(json.loads, path.read_text().splitlines()):
            steps.setdefault(iteration, set()).update(map(tuple, rows))
    return steps


class Cluster:
    """Three machines that run one command. `run` is the run folder on machine 0's disk."""

    def __init__(self, hosts, stack, folder):
        self.hosts, self.folder, self.run = hosts, folder, Run(hosts.disk(0) / "run")
        self.words, self.jobs, self._stack = ["--min-machines", 2], {}, stack

    def start(self, index, *words, ranks=1):
        url = f"tcp://node0:{PORT}"
        flags = ("--num-machines", 3, "--machine-rank", index, "--dist-url", url)
        words = (*flags, *traced(self.folder), *self.words, *words)
        run, under = Run(self.hosts.mount_point / "run"), self.hosts.command(index)
        with open(self.folder / f"console{index}", "w") as console:
            job = run.start(*words, ranks=ranks, under=under, stdout=console)
        self.jobs[index] = self._stack.enter_context(job)

    def start_all(self, *words, ranks=(1, 1, 1)):
        self.words += words
        for index, count in enumerate(ranks):
            self.start(index, ranks=count)

    def open(self, *gates):
        for gate in gates:
            (self.folder / f"gate{gate}").touch()

    def wait_at(self, gate, saved=None):
        pointer = self.run.folder / "last_checkpoint"
        self.jobs[0].wait_until(lambda: self.run.iteration() == gate - 1)
        if saved:
            self.jobs[0].wait_until(lambda: pointer.exists() and str(saved) in pointer.read_text())

    def wait_for_launch(self, number):
        self.jobs[0].wait_until(lambda: len(self.run.starts()) >= number)

    def wait_for_line(self, text, index=0):
        self.jobs[index].wait_until(lambda: text in self.console(index))

    def kill(self, index):
        os.killpg(self.jobs[index].pid, signal.SIGKILL)
        self.end(index, -signal.SIGKILL)

    def terminate(self, index):
        """As when a machine shuts down, the launcher and its ranks all get the signal."""
        for process in self.jobs[index].processes():
            if process.name().startswith("python"):
                process.terminate()

    def console(self, index):
        return (self.folder / f"console{index}").read_text()

    def end(self, index, expect=0):
        job = self.jobs.pop(index)
        job.finish(None)
        assert job.returncode == expect, self.console(index)
        return self.console(index)

    def finish(self, expect=0):
        self.open(5, 15, 25)
        return "".join(self.end(index, expect) for index in list(self.jobs))

    def changes(self):
        lines = (self.run.folder / "incidents.json").read_text().splitlines()
        keys = ("iteration", "before", "after", "lost", "joined")
        return [tuple(map(json.loads(line).get, keys)) for line in lines]

    def assert_as_unbroken(self, *words):
        folder = self.folder / "unbroken"
        folder.mkdir()
        for gate in (5, 15, 25):
            (folder / f"gate{gate}").touch()
        expected = Run(folder / "run").train(*traced(folder), *words, ranks=3)
        assert samples(self.folder) == samples(folder) and len(samples(folder)) > 25
        weights, others = self.run.checkpoint()["model"], expected.checkpoint()["model"]
        torch.testing.assert_close(weights, others, rtol=0, atol=1e-6)
        assert_rising(self.run)


@pytest.fixture
def cluster(tmp_path):
    if not can_make_hosts():
        pytest.skip("needs root, iproute2 and namespaces")
    with Hosts(tmp_path, 3) as hosts, ExitStack() as stack:
        yield Cluster(hosts, stack, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["power", "kill", "partition"])
def test_three_machines_go_to_two_and_back(cluster, loss):
    cluster.start_all()
    cluster.open(5)
    cluster.wait_at(15, saved=9)
    cluster.hosts.set_connected(1, loss == "kill")
    if loss != "partition":
        cluster.kill(1)
    cluster.open(15)
    cluster.wait_for_launch(2)
    cluster.wait_at(25)
    cluster.hosts.set_connected(1, True)
    if loss != "partition":
        cluster.start(1)
    cluster.wait_for_line("Taking in machine 1")
    cluster.open(25)
    cluster.wait_for_launch(3)
    output = cluster.finish()
    _, lost_at, back_at = cluster.run.starts()
    assert lost_at == 10 and 25 < back_at < 30
    assert cluster.changes() == [(10, 3, 2, [1], []), (back_at, 2, 3, [], [1])]
    assert output.count("Lost machine 1") == output.count("Machine 1 is gone.") == 1
    assert "Traceback" not in output and "SIGTERM" not in output
    cluster.assert_as_unbroken()


@pytest.mark.slow
def test_a_machine_that_shuts_down_loses_no_step(cluster):
    cluster.start_all("SOLVER.ACCUMULATE_STEPS", 2)
    cluster.wait_at(5)
    cluster.terminate(2)
    cluster.open(5)
    assert "The job goes on without this machine" in cluster.end(2, 128 + signal.SIGTERM)
    cluster.finish()
    assert cluster.changes() == [(7, 3, 2, [2], [])]
    cluster.assert_as_unbroken()


@pytest.mark.slow
def test_changes_before_the_first_checkpoint_are_kept_and_too_few_machines_wait(cluster):
    scaled = ("SOLVER.REFERENCE_WORLD_SIZE", 3)
    cluster.start_all(*scaled)
    cluster.wait_at(5)
    cluster.kill(2)
    cluster.wait_for_line("Machine 2 is gone")
    cluster.kill(1)
    cluster.wait_for_line("Waiting up to 0:30:00 for machines 1, 2")
    cluster.start(2)
    output = cluster.finish()
    assert cluster.changes() == [(0, 3, 2, [2], []), (0, 2, 2, [1], [2])]
    assert output.count("Machine 2 is gone.") == output.count("Machine 1 is gone.") == 1
    cluster.assert_as_unbroken(*scaled)


@pytest.mark.slow
def test_a_job_starts_without_a_late_machine_and_refuses_unfit_ones(cluster):
    cluster.words += ["SOLVER.REFERENCE_WORLD_SIZE", 3]
    cluster.start(0), cluster.start(1)
    cluster.wait_at(5)
    cluster.start(2, ranks=2)
    assert "has 2 ranks, and the job has planned for 1" in cluster.end(2, expect=2)
    cluster.start(2, "--min-machines", 1)
    assert "another has --num-machines 3 --min-machines 2" in cluster.end(2, expect=2)
    cluster.start(2, "SOLVER.BASE_LR", 1)
    cluster.wait_for_line("Taking in machine 2")
    cluster.open(5)
    assert "The job goes on without this machine" in cluster.end(2, expect=2)
    cluster.finish()
    assert [change[1:3] for change in cluster.changes()] == [(3, 2), (2, 3), (3, 2)]
    cluster.assert_as_unbroken()


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero"])
def test_shards_of_the_only_machine_left_reach_one_that_returns(cluster, strategy):
    cluster.start_all("--min-machines", 1, "PARALLEL.STRATEGY", strategy, ranks=(2, 1, 1))
    cluster.wait_at(5)
    cluster.terminate(1), cluster.terminate(2)
    cluster.open(5, 15)
    cluster.end(1, 128 + signal.SIGTERM), cluster.end(2, 128 + signal.SIGTERM)
    cluster.wait_at(25)
    cluster.start(2)
    cluster.wait_for_line("Taking in machine 2")
    cluster.finish()
    assert [change[1:] for change in cluster.changes()] == [(3, 1, [1, 2], []), (1, 2, [], [2])]
    cluster.assert_as_unbroken()


@pytest.mark.slow
def test_a_signal_to_machine_0_stops_all_and_a_later_machine_starts_no_run(cluster):
    cluster.start_all()
    cluster.wait_at(5)
    cluster.terminate(0)
    assert "Restarting" not in cluster.finish(128 + signal.SIGTERM)
    cluster.start(1)
    assert "No job has run on machine 0" in cluster.end(1, expect=2)
    assert cluster.run.starts() == [0]


@pytest.mark.slow
def test_a_crash_still_counts_against_max_restarts(cluster):
    cluster.start_all("--max-restarts", 1, *fault("SIGKILL", 12, rank=1))
    assert cluster.finish(expect=1).count("Rank 1 was killed") == 2
    assert not (cluster.run.folder / "incidents.json").exists()


@pytest.mark.slow
def test_a_crash_that_a_lost_machine_may_have_caused_does_not_count(cluster):
    """As NCCL aborts the ranks that are left."""
    pause = {"NAME": "Pause", "at": 15, "until": str(cluster.folder / "gate15")}
    crash = {"NAME": "Fault", "what": "SIGKILL", "at": 15, "once": str(cluster.folder / "once")}
    cluster.start_all(*with_hooks(pause, crash))
    cluster.wait_at(15, saved=9)
    cluster.kill(1)
    assert "Rank 0 was killed" in cluster.finish()
    assert cluster.run.starts() == [0, 10]


@pytest.mark.slow
def test_a_machine_that_is_back_before_it_is_missed_takes_its_place(cluster):
    cluster.start_all()
    cluster.open(5)
    cluster.wait_at(15, saved=9)
    cluster.kill(1)
    cluster.start(1)
    cluster.wait_for_line("Restarting.", index=1)
    cluster.finish()
    cluster.assert_as_unbroken()


@pytest.mark.slow
def test_a_batch_that_two_of_three_machines_cannot_share_is_refused(cluster):
    cluster.start_all("SOLVER.IMS_PER_BATCH", 9)
    assert cluster.finish(expect=2).count("2 ranks cannot share equally. Use 6 or 12") == 1


@pytest.fixture
def pool(monkeypatch):
    """Threads for launchers on loopback, which share the session's fork server."""
    monkeypatch.setattr(elastic_membership, "_SECONDS_TO_JOIN", 0)
    with ThreadPoolExecutor() as pool:
        yield pool


def wait_alone_for_another_machine(args):
    def wait(trainer):
        if trainer.iter == 4 and comm.get_world_size() == 1:
            Path(args.alone).touch()
            assert poll(lambda: stop_signals.received, 60)

    trainer_with(args, CallbackHook(after_step=wait)).train()


def test_a_machine_that_joins_is_taken_in_and_no_step_is_lost(pool, run, unbroken, tmp_path):
    words = (*PLAIN, "HOOKS", "[]")
    flags = ("--num-machines", 2, "--min-machines", 1, "--dist-url", f"127.0.0.1:{free_port()}")
    jobs = []
    for index in range(2):
        given = run.words(*words, *flags, "--machine-rank", index)
        args = default_argument_parser().parse_args(given)
        args.alone = tmp_path / "alone"
        jobs.append(pool.submit(launch_from_args, wait_alone_for_another_machine, args))
        assert poll(args.alone.exists, 120)
    assert [job.result() for job in jobs] == [None, None]
    assert run.starts() == [0, 6]
    records = map(json.loads, (run.folder / "incidents.json").read_text().splitlines())
    assert [(each["iteration"], each["after"]) for each in records] == [(0, 1), (6, 2)]
    torch.testing.assert_close(run.checkpoint()["model"], unbroken(*words).checkpoint()["model"])


def finish_when_asked_to_stop(started):
    with stop_signals.deferred():
        started.touch()
        return poll(lambda: stop_signals.received, 60)


def test_a_machine_that_joins_as_the_job_finishes_runs_nothing(pool, tmp_path):
    options = {"dist_url": f"127.0.0.1:{free_port()}", "min_machines": 1, "device": "cpu"}
    files = [tmp_path / "first", tmp_path / "second"]
    first = pool.submit(launch, finish_when_asked_to_stop, 1, 2, 0, args=files[:1], **options)
    assert poll(files[0].exists, 120)
    with pytest.raises(SystemExit, match="0"):
        launch(finish_when_asked_to_stop, 1, 2, 1, args=files[1:], **options)
    assert first.result() and not files[1].exists()


@pytest.mark.parametrize(
    ("machines", "minimum", "url", "message"),
    [
        (3, 0, "tcp://127.0.0.1:1", "--min-machines is 0 and --num-machines is 3"),
        (1, 2, "auto", "--min-machines is 2 and --num-machines is 1"),
        (3, 2, "file:///store", "--min-machines needs --dist-url tcp://"),
    ],
)
def test_bad_flags_are_refused(run, machines, minimum, url, message):
    run.train("--num-machines", machines, "--min-machines", minimum, "--dist-url", url, expect=2)
    assert message in run.output


def test_a_machine_gives_up_on_a_closed_port():
    with pytest.raises(InputError, match="Unless the job has ended"):
        StoreAddress("127.0.0.1", free_port()).connect(seconds_refused=0.1)
