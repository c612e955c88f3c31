"""Data that fails to load ends the run between two steps, and the run is saved there."""

import logging
import multiprocessing.reduction
import os
import random
import signal
import subprocess
import time

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from engine import HookBase, SimpleTrainer, comm, create_ddp_model
from engine.checkpoint import DetectionCheckpointer
from engine.data import TrainingSampler
from engine.hooks import CallbackHook, PeriodicCheckpointer, PreciseBN
from engine.parallel import unwrap_model
from engine.utils import seed_all_rng
from tests.runs import Job, assert_rising, assert_same_bits
from tests.trainers import toy_trainer

STEPS = 12


@pytest.fixture
def cues(tmp_path, monkeypatch):
    (folder := tmp_path / "cues").mkdir()
    monkeypatch.setenv("TEST_CUES", str(folder))
    return folder


@pytest.mark.parametrize(
    ("what", "code", "shared", "words"),
    [
        ("unreadable", 2, "1", ()),
        ("bug", 1, "0", ("DATALOADER.NUM_WORKERS", 1)),
    ],
)
def test_a_sample_that_fails_on_one_rank_is_named_and_loses_no_step(
    run, unbroken, cues, monkeypatch, what, code, shared, words
):
    monkeypatch.setenv("HOOKLINE_SHARED_MEMORY", shared)
    position = 3 * 24 + 13  # in rank 1's second micro-batch of iteration 3
    index = TrainingSampler(100, seed=3).indices(range(position, position + 1)).item()
    (cues / f"{what}@1,{index}").touch()
    accumulate = ("SOLVER.ACCUMULATE_STEPS", 2)
    words = (*words, *accumulate, "DATASETS.TRAIN", "fragile")
    run.train(*words, ranks=2, expect=code)
    assert run.output.count(f"(while loading sample {index})") == 1
    assert ("Rank 1 failed" in run.output) == (what == "bug")
    assert run.latest()["iteration"] == run.iteration() == 2 and run.latest()["trainer"]["exact"]
    assert_same_bits(run.train("--resume", *words, ranks=2), unbroken(*accumulate, ranks=2))
    assert_rising(run)


class Drawing:
    """A user's loader with a state, which draws from the global generator and fails on cue."""

    def __init__(self, fails_at, padding):
        self.fails_at, self.padding, self.position = fails_at, [0] * padding, 0

    def __iter__(self):
        while self.position < 5:
            self.position += 1
            batch = torch.randn(4, 3) + self.position, torch.ones(4, 1)
            self.fails_at -= 1
            if self.fails_at == -1:
                raise OSError("the disk is gone")
            yield batch
        self.position = 0

    def state_dict(self):
        return {"position": self.position, "padding": self.padding}

    def load_state_dict(self, state):
        self.position = state["position"]


class Curriculum(HookBase):
    """Its `before_step` and `before_epoch` change a saved state, and an unsaved one."""

    def __init__(self):
        self.calls = 0

    def before_epoch(self):
        self.calls += 100

    def before_step(self):
        self.calls += 1
        self.trainer.optimizer.param_groups[0]["lr"] *= 0.9
        unwrap_model(self.trainer.model)[2].p = random.random() / 2 + self.calls % 7 / 20

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class OwnStep(SimpleTrainer):
    def run_step(self):
        noise = torch.randn(())
        if comm.get_world_size() == 1:
            inputs, targets = next(self._data_loader_iter)
        else:
            ((inputs, targets),) = self.next_batches()
        self.optimizer.zero_grad()
        F.mse_loss(self.model(inputs + noise), targets).backward()
        self.optimizer.step()


def train(folder, loader, kind=SimpleTrainer, hooks=(), **options):
    """Returns the last finished iteration, the error's name and the weights."""
    seed_all_rng(comm.get_rank())
    network = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9)
    trainer = kind(create_ddp_model(network), loader, optimizer, loss_fn=F.mse_loss, **options)
    checkpointer = DetectionCheckpointer(trainer.model, folder, trainer=trainer)
    trainer.register_hooks([Curriculum(), PeriodicCheckpointer(checkpointer, 0), *hooks])
    checkpointer.resume_or_load("")
    error = None
    try:
        trainer.train(trainer.finished_iter + 1, STEPS)
    except (Exception, SystemExit) as caught:
        error = type(caught).__name__
    return trainer.start_iter, error, network.state_dict()


def fail_at_random_batches(folder):
    chance = random.Random(0)
    for case in range(6):
        kind, accumulate = [(SimpleTrainer, 1), (SimpleTrainer, 3), (OwnStep, 1)][case % 3]
        padding = [0, 5000][case % 2]  # a large state is copied seldom, and batches are replayed
        batch, failing_rank = chance.randrange(accumulate, STEPS * accumulate), chance.randrange(2)
        fails = comm.get_rank() == failing_rank % comm.get_world_size()
        options = {"kind": kind, "accumulate_steps": accumulate}
        _, _, expected = train("", Drawing(-1, padding), **options)
        _, error, _ = train(f"{folder}/{case}", Drawing(batch if fails else -1, padding), **options)
        assert error == ("OSError" if fails else "OtherRankFailed")
        start, error, weights = train(f"{folder}/{case}", Drawing(-1, padding), **options)
        assert (start, error) == (batch // accumulate, None)
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)


@pytest.mark.parametrize("ranks", [1, 2])
def test_users_loaders_hooks_and_steps_resume_exactly_from_any_batch(run_ranks, tmp_path, ranks):
    run_ranks(fail_at_random_batches, ranks, tmp_path)


def steps_that_handle_data_themselves(folder):
    class Retrying(SimpleTrainer):
        def run_step(self):
            try:
                return super().run_step()
            except OSError:
                return super().run_step()

    class LoadingOnRank0(SimpleTrainer):
        def run_step(self):
            comm.broadcast(next(self._data_loader_iter) if comm.is_main_process() else None)

    class LoadingInTurns(SimpleTrainer):
        def run_step(self):
            if self.iter == 0 or self.iter % 2 == comm.get_rank():
                next(self._data_loader_iter)
            comm.synchronize()

    class FailingAfterAnUpdate(OwnStep):
        def run_step(self):
            super().run_step()
            next(self._data_loader_iter)

    class UpdatingFirst(OwnStep):
        def run_step(self):
            self.optimizer.step()
            super().run_step()

    class RunningTheModelFirst(OwnStep):
        def run_step(self):
            unwrap_model(self.model)(torch.randn(2, 3))  # BatchNorm's statistics change
            super().run_step()

    errors = [
        train("", Drawing(3 if comm.get_rank() else -1, 0), Retrying)[1],
        train("", Drawing(-1, 0), LoadingOnRank0)[1],
        train("", Drawing(-1, 0), LoadingInTurns)[1],
        train(folder, Drawing(3, 0), FailingAfterAnUpdate)[1],
        train(folder, Drawing(3, 0), UpdatingFirst)[1],
        train(folder, Drawing(3, 0), RunningTheModelFirst)[1],
    ]
    return errors, os.listdir(folder)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_may_retry_or_load_alone_and_half_a_step_is_never_saved(run_ranks, tmp_path, ranks):
    outcomes = run_ranks(steps_that_handle_data_themselves, ranks, tmp_path)
    assert outcomes == ranks * [(3 * [None] + 3 * ["OSError"], [])]


def test_a_state_that_exists_only_after_the_first_step_is_no_error():
    class Lazy(Curriculum):
        def before_step(self):
            self.last = self.trainer.iter

        def state_dict(self):
            return {"last": self.last}

    assert train("", Drawing(-1, 0), hooks=[Lazy()])[1] is None


def test_data_that_fails_in_precise_bn_loses_no_step(tmp_path):
    hooks = [PreciseBN(5, nn.BatchNorm1d(3), Drawing(0, 0), 1)]
    assert train(tmp_path, Drawing(-1, 0), hooks=hooks)[1] == "OSError"
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000004.pth"


def test_workers_that_any_loader_forks_during_training_ignore_signals_from_others():
    def signal_a_new_worker(_):
        batches = iter(DataLoader(range(50), num_workers=1, collate_fn=lambda _: os.getpid()))
        subprocess.run(f"kill -TERM {(pid := next(batches))}", shell=True, check=True)
        assert list(batches) == 49 * [pid]

    toy_trainer(CallbackHook(after_step=signal_a_new_worker)).train(0, 1)


def test_a_hook_whose_state_is_too_large_to_copy_is_named(caplog):
    class Large(Curriculum):
        def state_dict(self):
            return super().state_dict() | {"average": torch.zeros(10**6)}

    logging.getLogger("engine").addHandler(caplog.handler)
    assert train("", Drawing(3, 0), hooks=[Large()])[1] == "OSError"
    assert "The state of Large is not copied" in caplog.text


def test_a_worker_that_dies_within_a_step_lets_it_finish(tmp_path):
    def kill_worker(trainer):
        if trainer.iter == 1:
            (worker,) = set(psutil.Process().children()) - others
            worker.kill()
            while worker.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)
            time.sleep(0.1)  # torch would raise by now

    others = set(psutil.Process().children())
    trainer = toy_trainer(CallbackHook(after_backward=kill_worker))
    data = TensorDataset(torch.randn(400, 3), torch.randn(400, 1))
    trainer.data_loader = DataLoader(data, 4, num_workers=1)
    checkpointer = DetectionCheckpointer(trainer.model, tmp_path, trainer=trainer)
    trainer.register_hooks([PeriodicCheckpointer(checkpointer, 0)])
    with pytest.raises(RuntimeError, match=r"DataLoader worker .* is killed"):
        trainer.train(0, 100)
    assert (tmp_path / "last_checkpoint").read_text() == "model_0000001.pth"


def test_a_worker_that_dies_while_its_batch_is_received_is_named():
    """A process's sockets close before its parent learns of its end. This is that moment.

    The worker stays alive, since torch would raise the error for its death in a later test.
    """

    def close_when_asked_for_a_tensor(_worker):
        multiprocessing.reduction.send_handle = lambda connection, *_: connection.close()

    trainer = toy_trainer()
    trainer.data_loader = DataLoader(
        torch.ones(4, 3), 4, num_workers=1, worker_init_fn=close_when_asked_for_a_tensor
    )
    with pytest.raises(RuntimeError, match=r"DataLoader worker \(pid"):
        trainer.train(0, 1)


def test_a_dead_worker_is_restarted_with_no_step_lost(run, unbroken, cues):
    index = TrainingSampler(100, seed=3).indices(range(97, 98)).item()
    (cues / f"die@1,{index}").touch()
    words = ("DATASETS.TRAIN", "fragile", "DATALOADER.NUM_WORKERS", 1)
    run.train("--max-restarts", 1, *words, ranks=2)
    assert "Rank 1 failed" in run.output and "DataLoader worker" in run.output
    finished = int(run.output.split("Ran ")[1].split()[0])
    assert run.starts() == [0, finished] and 0 < finished <= 4
    assert_same_bits(run, unbroken(ranks=2))


WRAPPED_LOADER = """
import os, signal, sys, torch
from torch.utils.data import DataLoader, TensorDataset
from engine.checkpoint import DetectionCheckpointer
from engine.hooks import CallbackHook, PeriodicCheckpointer
from tests.trainers import toy_trainer

def signal_the_group(trainer):
    if trainer.iter == 5:
        os.killpg(0, signal.SIGTERM)

trainer = toy_trainer(CallbackHook(after_backward=signal_the_group))
loader = DataLoader(TensorDataset(torch.randn(400, 3), torch.randn(400, 1)), 4, num_workers=2)
trainer.data_loader = (batch for batch in loader)
checkpointer = DetectionCheckpointer(trainer.model, sys.argv[1], trainer=trainer)
trainer.register_hooks([PeriodicCheckpointer(checkpointer, 0)])
try:
    trainer.train(0, 100)
finally:
    print("finished", trainer.finished_iter)
"""


def test_a_signal_that_kills_the_workers_of_a_wrapped_loader_still_saves(tmp_path):
    with Job(["-c", WRAPPED_LOADER, tmp_path]) as job:
        output = job.finish(128 + signal.SIGTERM)
    finished = int(output.split("finished ")[1].split()[0])
    assert finished in (5, 6) and "Traceback" not in output
    assert (tmp_path / "last_checkpoint").read_text() == f"model_{finished:07d}.pth"
