"""torch's and transformers' schedulers through a resume, an edit and an added group."""

import copy
import functools
import warnings

import pytest
import torch
from fvcore.common.param_scheduler import CosineParamScheduler
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler as S
from torch.optim.swa_utils import SWALR

from engine import SimpleTrainer, comm, hooks
from engine.solver import LRMultiplier
from engine.utils import InputError
from tests.parallel.training import MLP, Checks, QuietTrainer, assert_same_bits, train, under

STEPS, STOP = 20, 9
BATCH = torch.linspace(-1, 1, 12).view(4, 3), torch.ones(4, 1)


def ramp(step, length):
    return min((step + 1) / 3, (2 * length - step) / (2 * length))


def from_transformers(optimizer, n):
    import transformers

    return transformers.get_cosine_schedule_with_warmup(optimizer, 3, 2 * n)


class Custom(S.LRScheduler):
    def __init__(self, optimizer, length):
        self.length = length
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * ramp(self.last_epoch, self.length) for rate in self.base_lrs]


def peak(optimizer):
    return 2 * optimizer.defaults["lr"]


# Each is built from an optimizer and a length, which is 12, or 16 after an edit.
SCHEDULERS = {
    "LambdaLR": lambda o, n: S.LambdaLR(o, functools.partial(ramp, length=n)),
    "MultiplicativeLR": lambda o, n: S.MultiplicativeLR(o, lambda _: 1 - 1 / n),
    "StepLR": lambda o, n: S.StepLR(o, n // 4, 0.5),
    "MultiStepLR": lambda o, n: S.MultiStepLR(o, [n - 8, n], 0.5),
    "ConstantLR": lambda o, n: S.ConstantLR(o, 0.5, n - 4),
    "LinearLR": lambda o, n: S.LinearLR(o, 0.1, 1, n),
    "ExponentialLR": lambda o, n: S.ExponentialLR(o, 1 - 1 / n),
    "PolynomialLR": lambda o, n: S.PolynomialLR(o, 2 * n, 2),
    "CosineAnnealingLR": lambda o, n: S.CosineAnnealingLR(o, 2 * n),
    "CosineAnnealingWarmRestarts": lambda o, n: S.CosineAnnealingWarmRestarts(o, n // 4, 2),
    "CyclicLR": lambda o, n: S.CyclicLR(o, peak(o) / 4, peak(o), n // 3, mode="triangular2"),
    "OneCycleLR": lambda o, n: S.OneCycleLR(o, peak(o), 2 * n),
    "SequentialLR": lambda o, n: S.SequentialLR(
        o, [S.LinearLR(o, 0.1, 1, n - 6), S.CosineAnnealingLR(o, 2 * n)], [n - 6]
    ),
    "ChainedScheduler": lambda o, n: S.ChainedScheduler(
        [S.LinearLR(o, 0.1, 1, n), S.ExponentialLR(o, 0.9)]
    ),
    "a function in a sequence": lambda o, n: S.SequentialLR(
        o, [S.ConstantLR(o, 0.5, 3), S.LambdaLR(o, lambda step: ramp(step, n))], [3]
    ),
    "the end of a cycle": lambda o, n: S.OneCycleLR(o, peak(o), 24, final_div_factor=n),
    "LRMultiplier": lambda o, n: LRMultiplier(o, CosineParamScheduler(1, 0), 2 * n),
    "a subclass": Custom,
    "transformers": from_transformers,
}
NAMES = [pytest.param(n, marks=pytest.mark.slow) if n == "transformers" else n for n in SCHEDULERS]


def parts(lr):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1))
    groups = [{"params": model[1].weight}, {"params": model[1].bias, "lr": lr / 2}]
    return model, torch.optim.SGD(groups, lr, momentum=0.9)


def settings_of(optimizer):
    return [value for g in optimizer.param_groups for value in (g["lr"], g["momentum"])]


def by_hand(make, lr=0.01, length=12):
    optimizer = parts(lr)[1]
    scheduler, seen = make(optimizer, length), {}
    for step in range(STEPS):
        seen[step] = settings_of(optimizer)
        optimizer.step()
        scheduler.step()
    return seen


def launch(make, lr=0.01, length=12, extra=(), late=False, **options):
    """With `late`, the scheduler is built after the trainer, as in `DefaultTrainer`."""
    model, optimizer = parts(lr)
    scheduler = None if late else make(optimizer, length)
    trainer = SimpleTrainer(model, [BATCH], optimizer, loss_fn=F.mse_loss)
    trainer.scheduler = make(optimizer, length) if late else scheduler
    trainer.seen = {}
    note = hooks.CallbackHook(
        after_backward=lambda t: t.seen.update({t.iter: settings_of(optimizer)})
    )
    trainer.register_hooks([hooks.LRScheduler(**options), *extra, note])
    return trainer


def resume(first, second, stop=STOP, as_in_0_1=False):
    first.train(0, stop)
    state = copy.deepcopy(first.state_dict())
    if as_in_0_1:
        del state["hooks"]["LRScheduler"]["hookline"], state["optimizers"]["optimizer"]["groups"]
    second.model.load_state_dict(first.model.state_dict())
    second.load_state_dict(state)
    second.train(stop, STEPS)
    return second


def later(seen):
    return {step: values for step, values in seen.items() if step >= STOP}


def assert_close(seen, expected):
    torch.testing.assert_close(seen, expected, rtol=1e-9, atol=0)


def test_every_scheduler_of_torch_is_covered():
    assert set(S.__all__) - set(SCHEDULERS) == {"LRScheduler", "ReduceLROnPlateau"}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_resume_is_exact_and_an_edit_gives_the_new_schedule(name, late):
    make = SCHEDULERS[name]
    start = functools.partial(launch, make, late=late)
    assert resume(start(), start()).seen == later(by_hand(make))
    assert resume(start(), start(), as_in_0_1=True).seen == later(by_hand(make))
    for edit in ({"lr": 0.001}, {"length": 16}):
        expected = later(by_hand(make, **edit))
        assert expected != later(by_hand(make))
        edited = resume(start(), start(**edit))
        assert_close(edited.seen, expected)
        again = start(**edit)
        again.load_state_dict(copy.deepcopy(edited.state_dict()))
        assert settings_of(again.optimizer) == settings_of(edited.optimizer)


@pytest.mark.parametrize("name", ["CosineAnnealingLR", "OneCycleLR", "SequentialLR"])
def test_an_edit_also_reaches_a_checkpoint_of_the_release(name):
    make = SCHEDULERS[name]
    edited = resume(launch(make), launch(make, 0.001, 16), as_in_0_1=True)
    assert_close(edited.seen, later(by_hand(make, 0.001, 16)))


def nothing(optimizer, length):
    return None


@pytest.mark.parametrize("before", ["OneCycleLR", "ChainedScheduler", "LRMultiplier", None])
@pytest.mark.parametrize("after", ["CosineAnnealingLR", "LRMultiplier"])
def test_another_kind_of_scheduler_takes_over(before, after):
    first, second = launch(SCHEDULERS.get(before, nothing), late=True), launch(SCHEDULERS[after])
    assert_close(resume(first, second).seen, later(by_hand(SCHEDULERS[after])))


def test_without_a_scheduler_each_distinct_rate_is_only_recorded():
    trainer = resume(launch(SCHEDULERS["StepLR"]), launch(nothing))
    latest = trainer.storage.latest()
    rates = {name: value for name, (value, _) in latest.items() if name.startswith("lr")}
    assert rates == {"lr": 0.01, "lr/group_1": 0.005}


def halve(trainer):
    for group in trainer.optimizer.param_groups if trainer.iter == 3 else ():
        group["lr"] /= 2


@pytest.mark.parametrize(("name", "lr"), [("CosineAnnealingLR", 0.01), ("StepLR", 0.001)])
def test_a_hooks_change_of_the_rate_survives(name, lr):
    def start(lr):
        return launch(SCHEDULERS[name], lr, extra=[hooks.CallbackHook(after_step=halve)])

    whole = start(lr)
    whole.train(0, STEPS)
    assert_close(resume(start(0.01), start(lr)).seen, later(whole.seen))


def test_edits_that_cannot_take_effect_are_refused():
    make = SCHEDULERS["OneCycleLR"]
    with pytest.raises(InputError, match="cannot take the run's 9 steps"):
        resume(launch(make), launch(make, length=3))

    def with_two(length):
        trainer = launch(SCHEDULERS["LinearLR"], length=length)
        trainer.register_hooks([hooks.LRScheduler(None, S.StepLR(trainer.optimizer, 5))])
        return trainer

    with pytest.raises(InputError, match="ChainedScheduler"):
        resume(with_two(12), with_two(16))


def adding(event):
    def add(trainer):
        if trainer.iter == (5 if event == "before_step" else 4):
            trainer.optimizer.add_param_group({"params": trainer.model[0].parameters()})

    return [hooks.CallbackHook(**{event: add})]


@pytest.mark.parametrize("name", NAMES)
def test_an_added_group_follows_the_schedule_and_resumes(name):
    make = SCHEDULERS[name]
    whole = launch(make, extra=adding("after_step"))
    whole.train(0, STEPS)
    expected = {step: values + values[:2] * (step >= 5) for step, values in by_hand(make).items()}
    if name in (
        "StepLR",
        "MultiStepLR",
        "ConstantLR",
        "LinearLR",
        "ExponentialLR",
        "PolynomialLR",
        "ChainedScheduler",
    ):
        for step in range(5, STEPS):  # as in torch, the group starts from its own rate
            expected[step][4] *= 0.01 / expected[5][0]
    assert_close(whole.seen, expected)
    for event, stop in (("after_step", 5), ("before_step", 5), ("before_step", STOP)):
        starts = [launch(make, extra=adding(event)) for _ in range(2)]
        resumed = resume(*starts, stop)
        assert resumed.seen == {step: whole.seen[step] for step in range(stop, STEPS)}
        assert torch.equal(resumed.model[0].weight, whole.model[0].weight)
    edited = resume(launch(make, extra=adding("before_step")), launch(make, 0.001, 16))
    new = {step: values + values[:2] for step, values in by_hand(make, 0.001, 16).items()}
    assert_close(edited.seen, later(new))


def test_a_scheduler_that_a_hook_builds_anew_is_resumed():
    def restart(trainer):
        if trainer.iter == 5:
            trainer.optimizer.add_param_group({"params": trainer.model[0].parameters()})
            trainer.scheduler = S.CosineAnnealingLR(trainer.optimizer, 15)

    def start():
        make = SCHEDULERS["CosineAnnealingLR"]
        return launch(make, extra=[hooks.CallbackHook(before_step=restart)])

    whole = start()
    whole.train(0, STEPS)
    assert whole.seen[5][4] == 0.01
    assert resume(start(), start()).seen == later(whole.seen)


def test_weight_averaging_reaches_an_added_group():
    trainer = launch(lambda o, n: SWALR(o, 0.002, n), extra=adding("before_step"))
    trainer.train(0, STEPS)
    assert trainer.seen[STEPS - 1][::2] == pytest.approx([0.002] * 3)


def test_the_same_objects_resume_in_a_second_trainer():
    for make in (SCHEDULERS["CosineAnnealingLR"], SCHEDULERS["OneCycleLR"], plateau):
        whole, first = (launch(make, extra=adding("before_step"), period=1) for _ in range(2))
        whole.train(0, STEPS)
        first.train(0, STOP)
        second = SimpleTrainer(first.model, [BATCH], first.optimizer, loss_fn=F.mse_loss)
        second.register_hooks([hooks.LRScheduler(scheduler=first.scheduler, period=1)])
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        second.train(STOP, STEPS)
        assert settings_of(second.optimizer) == settings_of(whole.optimizer)


# ReduceLROnPlateau


def plateau(optimizer, length, mode="min"):
    return S.ReduceLROnPlateau(optimizer, mode, 6 / length, patience=1, threshold=0.5)


SCORES = [5, 2, 2, 2, 0.5, 2, 2, 2, 2, 2]


def scoring(name):
    hook = hooks.EvalHook(2, lambda: {name: SCORES[hook.trainer.finished_iter // 2]})
    return [hook]


def plateau_by_hand(values, period, mode="min", lr=0.01):
    optimizer = parts(lr)[1]
    scheduler, seen = plateau(optimizer, 12, mode), {}
    for step in range(STEPS):
        seen[step] = settings_of(optimizer)
        if (step + 1) % period == 0:
            scheduler.step(values[step // period])
    assert seen[STEPS - 1] != seen[0]
    return seen


@pytest.mark.parametrize(
    ("name", "mode", "metric"), [("val/loss", "min", ""), ("accuracy", "max", "accuracy")]
)
def test_a_plateau_scheduler_gets_each_evaluation_once(name, mode, metric):
    def start():
        return launch(functools.partial(plateau, mode=mode), extra=scoring(name), metric=metric)

    whole, expected = start(), plateau_by_hand(SCORES, 2, mode)
    whole.train(0, STEPS)
    assert whole.seen == expected
    for stop in (8, 12):
        assert resume(start(), start(), stop).seen == {s: expected[s] for s in range(stop, STEPS)}


def test_without_an_evaluation_it_gets_each_epochs_training_loss():
    trainer = launch(plateau, 1e-4)
    trainer.data_loader = [BATCH] * 4
    trainer.train(0, STEPS)
    losses = torch.tensor(trainer.storage.history("total_loss").values())[:, 0].view(-1, 4).mean(1)
    assert trainer.seen == plateau_by_hand(losses, 4, lr=1e-4)
    assert trainer.scheduler.best == pytest.approx(losses[0].item())
    assert trainer.scheduler.last_epoch == 5


def test_it_prefers_the_validation_loss_hook():
    data = torch.utils.data.TensorDataset(*BATCH)
    trainer = launch(plateau, 1e-4, extra=[*scoring("accuracy"), hooks.ValidationLoss(data, 5)])
    trainer.train(0, STEPS)
    losses = [value for value, _ in trainer.storage.history("validation/total_loss").values()]
    assert trainer.seen == plateau_by_hand(losses, 5, lr=1e-4)
    assert trainer.scheduler.best == losses[0]


def test_an_edit_of_a_plateau_scheduler_keeps_its_progress():
    first, second = (launch(plateau, length=n, extra=scoring("val/loss")) for n in (12, 24))
    resume(first, second, 8)
    assert second.seen[STEPS - 1][0] == pytest.approx(0.01 * 0.5 * 0.25**2)


def test_a_plateau_scheduler_says_when_it_has_no_metric():
    with pytest.raises(InputError, match=r"SOLVER\.PLATEAU_METRIC"):
        launch(functools.partial(plateau, mode="max")).train(0, 4)
    with pytest.raises(InputError, match="Did you mean accuracy"):
        launch(plateau, extra=scoring("accuracy"), metric="acuracy").train(0, 4)


class PlateauTrainer(QuietTrainer):
    @classmethod
    def build_lr_scheduler(cls, cfg, optimizer):
        return S.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)

    @classmethod
    def test(cls, cfg, model):
        return {"score": 1.0} if comm.is_main_process() else None


class FailingTrainer(PlateauTrainer):
    def test(self, cfg, model):
        return {"score": 1.0 if self.iter < 3 else 1 / 0}


on_two_ranks = Checks(2)
test_on_two_ranks = on_two_ranks.as_test()


@on_two_ranks.each("ddp", "zero")
def a_plateau_is_the_same_on_all_ranks_and_through_a_resume(folder, strategy):
    settings = MLP | under(strategy) | {"SOLVER.MAX_ITER": 7, "TEST.EVAL_PERIOD": 2}
    # The run resumes from the checkpoint that precedes an evaluation.
    settings |= {"SOLVER.PLATEAU_METRIC": "score", "SOLVER.CHECKPOINT_PERIOD": 0}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", "TypedStorage")  # torch 2.10's own, in a sharded save
        whole = train(folder / "whole", settings, trainer=PlateauTrainer)
    with pytest.raises(ZeroDivisionError):
        train(folder / "stopped", settings, trainer=FailingTrainer)
    assert comm.all_gather(whole.optimizer.param_groups[0]["lr"]) == [0.125, 0.125]
    train(folder / "resumed", settings, folder / "stopped" / "model_0000003.pth", PlateauTrainer)
    assert_same_bits(folder / "resumed", folder / "whole")
