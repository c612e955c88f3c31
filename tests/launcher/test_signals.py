"""Signals from outside, to real launchers."""

import os
import signal

import psutil
import pytest

from tests.runs import Job, assert_same_bits, fault, with_hooks

ENDLESS = ("SOLVER.MAX_ITER", 10**6, "SOLVER.CHECKPOINT_PERIOD", 0, "TEST.EVAL_PERIOD", 0)
WORKERS = ("DATALOADER.NUM_WORKERS", 1)


@pytest.mark.parametrize(
    ("number", "send", "ranks"),
    [
        (signal.SIGHUP, os.killpg, 2),
        pytest.param(signal.SIGINT, os.killpg, 2, marks=pytest.mark.slow),  # as in test_notebook.py
        (signal.SIGUSR1, os.kill, 2),
    ],
)
def test_a_signal_saves_and_exits_with_its_code(run, number, send, ranks):
    with run.start(*ENDLESS, *WORKERS, ranks=ranks) as job:
        job.wait_until(lambda: run.iteration() > 0)
        send(job.pid, number)
        output = job.finish(128 + number)
    assert "Traceback" not in output
    assert output.count(f"Stopped by {number.name}") == 1
    assert run.latest()["iteration"] == run.iteration()
    assert run.latest()["trainer"]["exact"]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_under_nohup_a_hangup_is_ignored_and_a_signal_to_the_group_still_saves(run, ranks):
    with run.start(*ENDLESS, *WORKERS, ranks=ranks, under=["nohup"]) as job:
        job.wait_until(lambda: run.iteration() > 0)
        os.killpg(job.pid, signal.SIGHUP)
        hung_up_at = run.iteration()
        job.wait_until(lambda: run.iteration() > hung_up_at + 20)
        os.killpg(job.pid, signal.SIGTERM)
        assert "Traceback" not in job.finish(128 + signal.SIGTERM)
    assert run.latest()["iteration"] == run.iteration()


def test_a_signal_during_a_long_evaluation_ends_it_at_once(run, unbroken):
    cue = {"NAME": "Fault", "at": 12, "where": "process"}
    words = with_hooks(cue | {"what": "hang"}, cue | {"what": "SIGTERM", "rank": 1})
    run.train(*words, ranks=2, expect=128 + signal.SIGTERM)
    assert run.latest()["iteration"] == 14
    assert_same_bits(run.train("--resume", ranks=2), unbroken(ranks=2))


@pytest.mark.parametrize(
    ("what", "ranks"),
    [("hang", 1), ("deadlock", 1), ("deadlock", 2)],
)
@pytest.mark.slow
def test_a_second_ctrl_c_quits_even_a_stuck_job(run, tmp_path, what, ranks):
    stuck = tmp_path / "stuck"
    with run.start(*WORKERS, *fault(what, 3, once=str(stuck)), ranks=ranks) as job:
        job.wait_until(stuck.exists)
        os.killpg(job.pid, signal.SIGINT)
        with pytest.raises(psutil.TimeoutExpired):
            psutil.Process(job.pid).wait(0.5)
        os.killpg(job.pid, signal.SIGINT)
        job.finish(128 + signal.SIGINT)


def test_one_ctrl_c_that_also_reaches_a_forked_child_and_an_event_loop_counts_once(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        """
import asyncio, multiprocessing, signal, time
from engine.utils.signals import stop_signals

def late_child():
    time.sleep(0.5)
    signal.raise_signal(signal.SIGINT)

async def main():
    heard = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR2, heard.set)
    for _ in range(2):
        with stop_signals.handled(), stop_signals.deferred():
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGUSR2)
            child = multiprocessing.get_context("fork").Process(target=late_child)
            child.start()
            child.join()
        await asyncio.wait_for(heard.wait(), 30)
        heard.clear()
        print("child:", child.exitcode)

asyncio.run(main())
"""
    )
    with Job([script]) as job:
        assert job.finish().count(f"child: {-signal.SIGINT}") == 2


def test_a_live_job_stays_on_loopback_keeps_its_folder_and_dies_whole(run):
    with run.start(*ENDLESS, *WORKERS, ranks=2) as job:
        job.wait_until(lambda: run.iteration() > 0)
        sockets = [each for process in job.processes() for each in process.net_connections("tcp")]
        listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert listening == {"127.0.0.1"}

        run.train("--resume", expect=2)
        assert "Another job (process" in run.output

        job.ranks()[0].suspend()  # not even a rank that cannot run any code may survive
        job.kill()
        job.finish(-signal.SIGKILL)
    assert run.train("--resume").checkpoint()["iteration"] == 39
