"""The hooks side by side, from one config, in real jobs."""

import json

import pytest
import torch

from tests.runs import Run, assert_rising, assert_same_bits, with_hooks

HOOKS = (
    {"NAME": "ValidationLoss", "dataset": "clean", "period": 5},
    {"NAME": "EarlyStopping", "metric": "validation/total_loss", "patience": 3, "min_delta": 0.02},
    {
        "NAME": "ReduceLROnPlateau",
        "metric": "validation/total_loss",
        "patience": 1,
        "min_delta": 0.03,
        "factor": 0.5,
    },
    {"NAME": "EMA", "decay": 0.7},
    {"NAME": "GradNorm", "norm_type": 2, "period": 5},
    {"NAME": "BestCheckpointer", "val_metric": "fit/error", "mode": "min"},
)


def words(*more_hooks):
    return ("SOLVER.MAX_ITER", 500, "SOLVER.STEPS", "()", *with_hooks(*HOOKS, *more_hooks))


def exact_metrics(run):
    exact = ("validation/", "grad_norm/", "fit/", "lr", "total_loss", "iteration")
    return [{k: v for k, v in record.items() if k.startswith(exact)} for record in run.metrics()]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("hooks") / "run").train(*words(), ranks=2)


def test_it_stops_early_with_a_final_checkpoint_and_results(stopped):
    assert 20 < stopped.checkpoint()["iteration"] < 200
    assert "validation/total_loss has not fallen in 3 evaluations" in stopped.output
    assert "The learning rate is now 0.025" in stopped.output
    assert stopped.results().keys() == {"clean"}
    names = {name for record in stopped.metrics() for name in record}
    assert {"validation/loss_fit", "grad_norm/total", "grad_norm/layers.0.weight"} <= names


@pytest.mark.slow
def test_killed_and_resumed_it_stops_at_the_same_iteration_with_the_same_bits(stopped, run):
    last = stopped.checkpoint()["iteration"]
    kills = [(12, 1, "step"), (last - 6, 0, "step"), (last, 1, "step"), (last, 0, "evaluate")]
    for at, rank, where in kills:
        kill = {"NAME": "Fault", "what": "SIGKILL", "at": at, "rank": rank, "where": where}
        run.train("--resume", *words(kill), ranks=2, expect=1)
    run.train("--resume", *words(), ranks=2)

    assert run.checkpoint()["iteration"] == last
    assert_same_bits(run, stopped)
    assert_rising(run)
    assert run.results() == stopped.results()
    assert exact_metrics(run) == exact_metrics(stopped)

    run.train("--resume", *words(), ranks=2)
    assert run.checkpoint()["iteration"] == last
    assert "Raise the patience to continue" in run.output


def test_eval_only_scores_the_average_and_model_best_holds_it(stopped, run):
    def score(file, *hooks):
        weights = stopped.folder / file
        run.train("--eval-only", "MODEL.WEIGHTS", weights, "HOOKS", json.dumps(hooks))
        return run.results()["clean"]["fit"]["error"]

    final = stopped.results()["clean"]["fit"]["error"]
    assert score("model_final.pth", *HOOKS) == final
    assert "EMA: evaluating the averaged weights" in run.output
    assert score("model_final.pth") != final
    assert score("model_best.pth") == min(r.get("fit/error", 9) for r in stopped.metrics())


def test_validation_loss_on_and_off_gives_identical_weights_and_buffers(run, unbroken):
    run.train(*with_hooks(HOOKS[0]), ranks=2)
    assert_same_bits(run, unbroken(ranks=2))
    of_each_rank = [each.checkpoint()["trainer"]["ranks"][1] for each in (run, unbroken(ranks=2))]
    for name in ("buffers/layers.1.running_mean", "buffers/layers.1.running_var"):
        assert torch.equal(of_each_rank[0][name], of_each_rank[1][name])


def test_a_time_limit_saves_and_stops_and_the_resume_is_exact(run, unbroken):
    run.train(*with_hooks({"NAME": "TimeLimit", "limit": 1e-9}))
    assert run.latest()["iteration"] == 1
    assert_same_bits(run.train("--resume"), unbroken())
