"""Whatever goes wrong ends the job, once, with the right code and the rank's name."""

import os

import pytest
import torch

from engine import DefaultTrainer, HookBase, comm, default_setup, load_config
from engine.utils.errors import RestartNeeded
from tests.runs import assert_same_bits, fault, with_hooks
from tests.trainers import trainer_with


def test_one_ranks_exception_is_shown_once_with_its_rank_hook_and_event(run):
    run.train(*fault("raise", 12, rank=1), ranks=3, expect=1)
    assert run.output.count("Traceback") == 1
    assert "Rank 1 failed" in run.output
    assert "in the hook Fault, during before_step" in run.output
    assert "the fault struck" in (run.folder / "log.txt.rank1").read_text()


def test_a_killed_rank_is_named_and_the_others_stay_silent(run):
    run.train(*fault("SIGKILL", 12, rank=2), ranks=3, expect=1)
    assert "Rank 2 was killed by SIGKILL" in run.output
    assert "Traceback" not in run.output


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_non_finite_loss_is_named_and_never_saved(run, ranks):
    run.train(*fault("nan", 12, rank=ranks - 1), ranks=ranks, expect=1)
    assert run.output.count(f"loss_fit became nan on rank {ranks - 1} at iteration 12") == 1
    assert run.checkpoints() == ["model_0000009.pth"]
    assert all(weight.isfinite().all() for weight in run.latest()["model"].values())


def poison_the_last_gradient(args):
    class Poison(HookBase):
        def after_backward(self):
            if self.trainer.iter == 39:
                self.trainer.model.layers[0].weight.grad[0, 0] = torch.inf

    trainer_with(args, Poison()).train()


def test_non_finite_weights_behind_a_finite_loss_are_not_saved_either(run):
    run.train(ranks=2, expect=1, main=poison_the_last_gradient)
    assert "layers.0.weight is no longer finite" in run.output
    assert run.latest()["iteration"] == 29


@pytest.mark.slow
def test_restarts_after_a_crash_a_kill_and_a_hang_end_with_the_same_bits(run, unbroken, tmp_path):
    faults = [
        {"NAME": "Fault", "what": what, "at": at, "rank": at % 3, "once": str(tmp_path / what)}
        for what, at in [("raise", 3), ("SIGKILL", 22), ("hang", 35)]
    ]
    run.train("--max-restarts", 3, "WATCHDOG.TIMEOUT", 2, *with_hooks(*faults), ranks=3)
    assert_same_bits(run, unbroken(ranks=3))
    starts = run.starts()
    assert starts[0] == 0 and starts[1] in (15, 20) and starts[2] == 30


def test_restarts_run_out(run):
    run.train("--max-restarts", 2, *fault("SIGKILL", 12), expect=1)
    assert run.output.count("Rank 0 was killed") == 3


def test_the_same_exception_at_the_same_iteration_is_restarted_only_once(run, tmp_path):
    always = {"NAME": "Fault", "what": "raise", "at": 13}
    once = always | {"at": 12, "once": str(tmp_path / "once")}
    run.train("--max-restarts", 9, *with_hooks(once, always), expect=1)
    assert run.output.count("the fault struck\n") == 3
    assert "came twice, so the job is not restarted" in run.output


def needing_restarts(args):
    """In the first launches, the last rank asks for a restart while the others wait for it."""
    changes = os.environ["CHANGES"].split()[int(os.environ.get("HOOKLINE_RESTART_COUNT", 0)) :]

    class Asks(HookBase):
        def before_step(self):
            if changes and self.trainer.iter == 12 and comm.get_rank() == args.num_gpus - 1:
                raise RestartNeeded(f"Trying {changes[0]} parts.", changes[0])

    trainer_with(args, Asks()).train()


def test_a_restart_that_a_rank_needs_takes_no_max_restarts(run, unbroken, monkeypatch):
    monkeypatch.setenv("CHANGES", "2 4")
    run.train(ranks=2, main=needing_restarts)
    assert run.output.count("Trying 4 parts.") == 1 and run.output.count("Restarting.") == 2
    assert run.starts() == [0, 10, 10]
    assert_same_bits(run, unbroken(ranks=2))


@pytest.mark.slow
def test_a_needed_restart_is_not_counted_and_not_made_twice(run, monkeypatch, tmp_path):
    monkeypatch.setenv("CHANGES", "2 0 4 8 4")
    crash = fault("raise", 11, once=str(tmp_path / "once"))
    run.train("--max-restarts", 1, *crash, ranks=2, expect=1, main=needing_restarts)
    assert run.output.count("Restarting (1 of 1).") == 1 and run.output.count("Restarting.") == 3
    assert "came twice, so the job is not restarted" in run.output


def test_without_a_launcher_a_needed_restart_is_an_error(run, monkeypatch):
    monkeypatch.setenv("CHANGES", "2")
    run.train(expect=1, main=needing_restarts)
    assert "error: Trying 2 parts." in run.output and "Traceback" not in run.output


def test_bad_input_is_said_once_and_not_retried(run):
    run.train("--max-restarts", 2, "SOLVER.IMS_PER_BATCH", 50, ranks=3, expect=2)
    message = "SOLVER.IMS_PER_BATCH is 50, which 3 ranks cannot share equally. Use 48 or 51."
    assert run.output.count(message) == 1
    assert "Traceback" not in run.output and "Restarting" not in run.output


def crash_at_first_before_the_run_begins(args):
    cfg = load_config(args)
    default_setup(cfg, args)
    assert os.environ["HOOKLINE_RESTART_COUNT"] != "0"
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(args.resume)
    trainer.train()


def test_a_restart_does_not_resume_an_earlier_run_in_the_folder(run):
    run.train("SOLVER.MAX_ITER", 20)
    run.train("--max-restarts", 1, "SOLVER.MAX_ITER", 5, main=crash_at_first_before_the_run_begins)
    assert run.checkpoint()["iteration"] == 4
    assert run.checkpoint("earlier_run_1/model_final.pth")["iteration"] == 19


def fail_with_a_collective_in_after_train(args):
    class Waits(HookBase):
        def after_train(self):
            comm.synchronize()

    trainer_with(args, Waits()).train()


def test_a_hook_cannot_hang_a_crashed_job_with_a_collective(run):
    run.train(*fault("raise", 3), ranks=2, expect=1, main=fail_with_a_collective_in_after_train)
    assert "the fault struck" in run.output
