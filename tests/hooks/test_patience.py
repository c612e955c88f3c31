"""EarlyStopping, ReduceLROnPlateau and TimeLimit."""

import math
import random
import time
from datetime import timedelta

import pytest
import torch
from fvcore.common.param_scheduler import LinearParamScheduler

from engine import HookBase, comm
from engine.hooks import EarlyStopping, LRScheduler, ReduceLROnPlateau, TimeLimit
from engine.testing import run_hook
from engine.utils import InputError


class Scores(HookBase):
    """Records `values` as "score", one every `period` steps, on rank 0 alone."""

    def __init__(self, values, period=1):
        self.values, self.period = values, period

    def before_step(self):
        self.trainer.storage.put_scalar("rate", self.trainer.optimizer.param_groups[0]["lr"])

    def after_step(self):
        count, rest = divmod(self.trainer.iter + 1, self.period)
        if not rest and comm.is_main_process():
            self.trainer.storage.put_scalar("score", self.values[count - 1])


@pytest.mark.parametrize("seed", range(5))
def test_early_stopping_stops_where_the_definition_says_wherever_it_is_resumed(seed):
    rng = random.Random(seed)
    patience, period, sign = rng.randint(1, 4), rng.randint(1, 3), rng.choice([1, -1])
    gains = [0, *rng.choices([0, 1, 2, 3, math.nan], k=30)]
    records = [i for i, gain in enumerate(gains) if not any(old >= gain for old in gains[:i])]
    records = [i for i in records if not math.isnan(gains[i])]
    last = next(i for i in range(30) if not any(i - patience < r <= i for r in records))
    expected = (last + 1) * period + 1  # the request takes one more step

    hooks = [
        Scores([sign * gain for gain in gains], period),
        EarlyStopping("score", patience, "max" if sign == 1 else "min"),
    ]
    for resume_at in (None, rng.randrange(1, expected), expected - 1, expected):
        (run,) = run_hook(hooks, iterations=30 * period, resume_at=resume_at)
        assert run.iterations == expected
        assert run.stop_reason.startswith("score has not")


def test_a_metric_of_rank_0_stops_all_ranks_and_small_gains_do_not_count():
    hooks = [Scores([1, 1.05, 1.09, 5, 6]), EarlyStopping("score", 2, min_delta=0.1)]
    assert [run.iterations for run in run_hook(hooks, ranks=2, iterations=5)] == [4, 4]


def test_a_falling_error_is_a_gain_by_default():
    assert run_hook(EarlyStopping("toy/error", 1), iterations=12)[0].stop_reason is None
    assert run_hook(EarlyStopping("toy/error", 1, "max"), iterations=12)[0].iterations == 11


def test_early_stopping_leaves_the_losses_on_the_device(monkeypatch):
    from engine.events.step_losses import StepLosses

    shown, show = [], StepLosses.show
    monkeypatch.setattr(StepLosses, "show", lambda self: (shown.append(1), show(self)))
    run_hook([EarlyStopping("toy/error", 100)], iterations=60)
    assert len(shown) < 20


@pytest.mark.parametrize("kind", [EarlyStopping, ReduceLROnPlateau])
def test_a_metric_that_never_appears_is_refused_with_those_that_do(kind):
    with pytest.raises(
        InputError, match=r"mean toy/error\? The metrics are: .*total_loss"
    ) as early:
        run_hook(kind("toy/eror", 3))
    assert "during after_step" in early.value.__notes__[0]
    with pytest.raises(InputError, match="which has not appeared") as late:
        run_hook([kind("nothing", 3), Scores(range(10))])
    assert "during after_train" in late.value.__notes__[0]


@pytest.mark.parametrize(("ranks", "resume_at"), [(1, None), (1, 3), (2, 4)])
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_plateau_lowers_the_rate_on_every_rank_down_to_the_floor(ranks, resume_at, scheduled):
    hooks = [
        Scores([1, 1, 1, 2, 0, 0, 0, 0, 0, 0]),
        ReduceLROnPlateau("score", 2, factor=0.5, min_lr=0.004, period=1),
        *([LRScheduler(scheduler=LinearParamScheduler(1, 0))] if scheduled else []),
    ]
    bases = [0.02] * 3 + [0.01] * 3 + [0.005] * 2 + [0.004] * 2
    expected = [base * (1 - i / 10 if scheduled else 1) for i, base in enumerate(bases)]
    for run in run_hook(hooks, ranks=ranks, resume_at=resume_at):
        assert list(run.metrics["rate"].values()) == pytest.approx(expected)


def test_a_plateau_refuses_a_scheduler_that_would_undo_it():
    other = torch.optim.SGD([torch.zeros(1)])
    scheduler = LRScheduler(other, torch.optim.lr_scheduler.CosineAnnealingLR(other, 10))
    with pytest.raises(InputError, match="CosineAnnealingLR may undo"):
        run_hook([scheduler, ReduceLROnPlateau("toy/error", 1)])


def test_the_time_limit_of_any_rank_stops_all_of_them():
    class Slow(HookBase):
        def before_step(self):
            if (self.trainer.iter, comm.get_rank()) == (3, 1):
                real = time.monotonic
                time.monotonic = lambda: real() + 3600

    runs = run_hook([Slow(), TimeLimit("1h")], ranks=2)
    assert [run.iterations for run in runs] == [5, 5]
    assert "time limit of 1:00:00" in runs[0].stop_reason


@pytest.mark.parametrize(
    "limit",
    [5400, "5400", "90m", "1.5h", "1h30m", "1h 30m", "1:30:00", "0-01:30:00", timedelta(0, 5400)],
)
def test_a_time_limit_may_be_spelt_in_many_ways(limit):
    assert TimeLimit(limit)._seconds == 5400


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TimeLimit("1:30"), "limit is '1:30'"),
        (lambda: TimeLimit(0), "limit is 0"),
        (lambda: EarlyStopping("a", 0), "patience is 0"),
        (lambda: EarlyStopping("a", 1.5), "patience is 1.5"),
        (lambda: EarlyStopping("a", 1, "lowest"), "Use max or min"),
        (lambda: ReduceLROnPlateau("a", 1, factor=10), "factor is 10"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(InputError, match=message):
        build()


def test_a_first_evaluation_at_the_very_end_is_no_missing_metric():
    (run,) = run_hook(EarlyStopping("toy/error", 2), iterations=5)
    assert (run.iterations, list(run.metrics["toy/error"])) == (5, [5])
