import json
import math

import pytest
import torch
from fvcore.common.checkpoint import Checkpointer
from fvcore.common.param_scheduler import LinearParamScheduler
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from engine import SimpleTrainer, comm, hooks
from engine.checkpoint import DetectionCheckpointer
from engine.utils import InputError
from tests.trainers import toy, toy_trainer


@pytest.mark.parametrize(
    ("length", "period", "at_end", "expected"),
    [
        (6, 3, True, [2, 6]),
        (7, 3, True, [2, 5, 7]),
        (6, 3, False, [2, 5]),
        (6, 0, True, [6]),
        (7, "epoch", False, [2, 5]),
        (13, "2 epochs", False, [5, 11]),
    ],
)
def test_when_evaluations_happen(length, period, at_end, expected):
    seen = []
    trainer = toy_trainer(hooks.EvalHook(period, lambda: seen.append(trainer.iter), at_end))
    trainer.train(0, length)
    assert seen == expected


def test_an_evaluation_must_return_numbers():
    with pytest.raises(InputError, match="a/b is 'high', not a number"):
        toy_trainer(hooks.EvalHook(0, lambda: {"a": {"b": "high"}})).train(0, 1)


@pytest.mark.parametrize(("mode", "best"), [("max", 3), ("min", 5)])
def test_best_checkpointer_skips_ties_and_nan_and_leaves_the_pointer(tmp_path, mode, best):
    scores = iter([2, math.nan, 1, 3, 3, 0])
    trainer = toy_trainer(hooks.EvalHook(1, lambda: {"score": next(scores)}))
    checkpointer = Checkpointer(trainer.model, str(tmp_path))
    checkpointer.save("start")
    trainer.register_hooks([hooks.BestCheckpointer(1, checkpointer, "score", mode)])
    trainer.train(0, 6)
    assert torch.load(tmp_path / "model_best.pth")["iteration"] == best
    assert (tmp_path / "last_checkpoint").read_text() == "start.pth"


def test_a_metric_that_never_appears_is_an_error_that_lists_those_that_do():
    best = hooks.BestCheckpointer(1, None, "scor")
    with pytest.raises(InputError, match=r"Did you mean score\? .* data_time, score, total_loss"):
        toy_trainer(hooks.EvalHook(1, lambda: {"score": 1}), best).train(0, 2)


def test_a_param_scheduler_spans_the_run_and_the_recorded_rate_is_the_one_used():
    trainer = toy_trainer(hooks.LRScheduler(scheduler=LinearParamScheduler(1, 0)))
    trainer.train(0, 4)
    rates = [rate for rate, _ in trainer.storage.history("lr").values()]
    assert rates == pytest.approx([0.1, 0.075, 0.05, 0.025])


@pytest.mark.parametrize(("warmup_iter", "count"), [(3, 48), (0, 50)])
def test_the_timer_starts_with_the_last_step_of_its_warm_up(warmup_iter, count):
    trainer = toy_trainer(hooks.IterationTimer(warmup_iter))
    trainer.train(5, 55)
    assert [at for _, at in trainer.storage.history("time").values()] == [*range(55 - count, 55)]


def test_precise_bn_finds_the_true_statistics():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    batches = [(torch.randn(50, 2) * 3 + 7, torch.zeros(50, 1)) for _ in range(4)]
    trainer = SimpleTrainer(model, batches, torch.optim.SGD(model.parameters()), loss_fn=F.mse_loss)
    trainer.register_hooks([hooks.PreciseBN(0, model, batches, 4)])
    trainer.train(0, 2)
    inputs = torch.cat([batch[0] for batch in batches])
    torch.testing.assert_close(model[0].running_mean, inputs.mean(0))
    torch.testing.assert_close(model[0].running_var, inputs.var(0), rtol=0.01, atol=0)


def test_precise_bn_keeps_the_moving_averages_after_a_nan(caplog):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    batch = torch.arange(8.0).view(4, 2), torch.zeros(4, 1)
    trainer = SimpleTrainer(model, [batch], torch.optim.SGD(model.parameters()), loss_fn=F.mse_loss)
    trainer.register_hooks([hooks.PreciseBN(0, model, [(batch[0] / 0, batch[1])], 1)])
    trainer.train(0, 1)
    torch.testing.assert_close(model[0].running_mean, 0.1 * batch[0].mean(0))
    assert "statistics are not finite" in caplog.text


def test_the_profiler_traces_the_chosen_step(tmp_path):
    profiler = hooks.TorchProfiler(lambda t: t.iter == 1, str(tmp_path), save_tensorboard=False)
    toy_trainer(profiler, hooks.TorchMemoryStats()).train(0, 3)
    (trace,) = tmp_path.iterdir()
    assert trace.name == "profiler-trace-iter1.json"
    assert "aten::tanh" in {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}


@pytest.mark.cuda
def test_memory_stats_are_logged_up_to_their_limit(run):
    run.train("MODEL.DEVICE", "cuda", "HOOKS", "[{NAME: TorchMemoryStats, period: 5, max_runs: 2}]")
    assert run.output.count("max_memory_reserved:") == 2


def test_an_edited_rate_takes_effect_under_a_param_scheduler():
    def trainer(rate):
        model, data, _ = toy()
        made = SimpleTrainer(
            model, [data[:]], torch.optim.SGD(model.parameters(), rate), loss_fn=F.mse_loss
        )
        made.register_hooks([hooks.LRScheduler(scheduler=LinearParamScheduler(1, 0))])
        return made

    first, second = trainer(0.1), trainer(0.01)
    first.train(0, 2)
    second.load_state_dict(first.state_dict())
    second.train(2, 4)
    rates = [rate for rate, _ in second.storage.history("lr").values()]
    assert rates == pytest.approx([0.1, 0.05, 0.005, 0.0025])


def test_ranks_that_start_at_different_iterations_are_refused(run_ranks):
    def train():
        with pytest.raises(InputError, match="start at different points"):
            toy_trainer().train(comm.get_rank(), 3)

    run_ranks(train, 2)


def train_with_a_checkpoint_hook_on_rank_0(folder, resume_from=None):
    model, data, optimizer = toy()
    model[1].p = 0.5
    torch.manual_seed(comm.get_rank())
    trainer = SimpleTrainer(model, DataLoader(data, 4, shuffle=True), optimizer, loss_fn=F.mse_loss)
    checkpointer = DetectionCheckpointer(model, folder, trainer=trainer)
    saving = hooks.PeriodicCheckpointer(checkpointer, 3, gather=True)
    scoring = hooks.EvalHook(2, lambda: {"ranks": len(comm.all_gather(None))})
    trainer.register_hooks([saving if comm.is_main_process() else None, scoring])
    if resume_from:
        checkpointer.load(resume_from)
    trainer.train(trainer.iter + 1 if resume_from else 0, 7)
    return model.state_dict()


def test_a_checkpoint_hook_on_rank_0_may_gather_the_state_of_all_ranks(run_ranks, tmp_path):
    unbroken = run_ranks(train_with_a_checkpoint_hook_on_rank_0, 3, tmp_path / "unbroken")
    saved = str(tmp_path / "unbroken/model_0000002.pth")
    resumed = run_ranks(train_with_a_checkpoint_hook_on_rank_0, 3, tmp_path / "resumed", saved)
    assert torch.load(saved)["trainer"]["exact"]
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
