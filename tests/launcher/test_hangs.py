"""A hang is reported in every phase, and slow work or a suspended job is not."""

import atexit
import os
import re
import signal
import socket
import threading
import time

import pytest

from engine import DefaultTrainer, comm, default_setup, load_config
from engine.evaluation import DatasetEvaluator
from engine.utils import report_progress
from tests.runs import Job, fault, with_hooks
from tests.trainers import trainer_with
from tools import train_net

TIMEOUT = ("WATCHDOG.TIMEOUT", 1.5)
SHORT = ("SOLVER.MAX_ITER", 2, *TIMEOUT)


def findings(run):
    return re.findall(r"Ranks? [\d, ]+: \w+", run.output)


@pytest.mark.parametrize("where", ["step", "process"])
def test_a_hang_is_reported_with_the_stuck_rank_and_its_stack(run, where):
    run.train(*TIMEOUT, *fault("hang", 12, rank=1, where=where), ranks=3, expect=1)
    assert findings(run) == ["Rank 1: stuck"]
    assert "1.5 s (WATCHDOG.TIMEOUT)" in run.output and "in strike\n    time.sleep" in run.output


@pytest.mark.slow
def test_a_frozen_rank_is_named(run):
    run.train(*TIMEOUT, *fault("SIGSTOP", 12, rank=1), ranks=2, expect=1)
    assert "Rank 1: no answer" in run.output


def wait_for_ever():
    time.sleep(600)


def hang_before_the_setup(args):
    if comm.get_rank() == 1:
        wait_for_ever()
    train_net.main(args)


def hang_in_an_exit_handler(args):
    train_net.main(args)
    if comm.get_rank() == 1:
        atexit.register(wait_for_ever)


def leave_a_thread(args):
    train_net.main(args)
    if comm.get_rank() == 1:
        threading.Thread(target=wait_for_ever).start()


def hang_in_eval_only(args):
    class Hanging(DatasetEvaluator):
        def process(self, inputs, outputs):
            if comm.get_rank() == 1:
                wait_for_ever()

    default_setup(cfg := load_config(args), args)
    DefaultTrainer.test(cfg, DefaultTrainer.prepare_model(cfg), Hanging())


@pytest.mark.parametrize(
    "main", [hang_before_the_setup, hang_in_eval_only, hang_in_an_exit_handler, leave_a_thread]
)
@pytest.mark.slow
def test_a_hang_outside_training_is_reported(run, main):
    run.train(*SHORT, *["--eval-only"] * (main is hang_in_eval_only), ranks=2, expect=1, main=main)
    assert findings(run) == ["Rank 1: stuck"] and "in wait_for_ever" in run.output


def test_a_stalled_download_is_reported(run, tmp_path, monkeypatch):
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/weights.pth"
        run.train(*SHORT, "MODEL.WEIGHTS", url, ranks=2, expect=1)
    assert findings(run) == ["Rank 0: stuck"] and "in local_path" in run.output


def work_long_on_rank_0(args):
    class Trainer(DefaultTrainer):
        @classmethod
        def test(cls, cfg, model):
            for _ in range(12 * comm.is_main_process()):
                time.sleep(0.2)
                report_progress()
            return {"done": 1}

    deadline = time.monotonic() + 3 * comm.is_main_process()
    any(time.monotonic() > deadline for _ in iter(int, 1))  # busy, and reports nothing
    trainer_with(args, trainer_class=Trainer).train()


@pytest.mark.slow
def test_a_busy_start_and_an_evaluation_that_makes_progress_are_no_hang(run):
    run.train(*SHORT, ranks=2, main=work_long_on_rank_0)
    assert run.metrics()[-1]["done"] == 1


@pytest.mark.slow
def test_scoring_has_a_longer_timeout_of_its_own(run):
    cue = {"NAME": "Fault", "what": "hang", "where": "evaluate", "rank": 1}
    pause = {"NAME": "Fault", "what": "hang", "at": 15, "seconds": 0.7}  # right after the first
    hooks = with_hooks(cue | {"at": 12, "seconds": 2.5}, pause, cue | {"at": 20})
    run.train(*TIMEOUT, "WATCHDOG.SCORING_TIMEOUT", 4, *hooks, ranks=2, expect=1)
    assert run.latest()["iteration"] == 29
    assert "4 s (WATCHDOG.SCORING_TIMEOUT)" in run.output and findings(run) == ["Rank 1: stuck"]


@pytest.mark.slow
def test_a_single_rank_survives_a_suspension_and_is_ended_when_it_hangs_with_the_gil(run):
    cue = {"NAME": "Fault", "what": "deadlock with the GIL", "at": 35}
    with run.start(*TIMEOUT, *with_hooks({"NAME": "Slow", "seconds": 0.02}, cue)) as job:
        job.wait_until(lambda: run.iteration() > 0)
        os.killpg(job.pid, signal.SIGSTOP)
        time.sleep(7)  # longer than the timeout and its margin for native code
        os.killpg(job.pid, signal.SIGCONT)
        output = job.finish(1)
    assert run.iteration() == 34
    before, _, stacks = output.partition("error: The job hangs")
    assert "most recent call" not in before
    assert "rank 0 has been stuck in native code" in stacks and "in strike" in stacks


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_ranks_that_all_hang_with_the_gil_are_restarted(run, tmp_path, ranks):
    cue = {"NAME": "Fault", "what": "deadlock with the GIL", "at": 12}
    cues = [cue | {"rank": rank, "once": str(tmp_path / str(rank))} for rank in range(ranks)]
    run.train("--max-restarts", 1, *TIMEOUT, *with_hooks(*cues), ranks=ranks)
    assert run.starts() == [0, 10]


LINGERING = """
import time
from concurrent.futures import ThreadPoolExecutor
from engine import default_argument_parser, launch_from_args

def upload():
    time.sleep(600)

pool = ThreadPoolExecutor()
launch_from_args(lambda _: pool.submit(upload), default_argument_parser().parse_args())
"""


@pytest.mark.slow
def test_a_single_process_that_cannot_exit_is_reported():
    with Job(["-c", LINGERING, *TIMEOUT]) as job:
        output = job.finish(1)
    assert "The job hangs" in output and "in upload" in output
