"""A skipped step changes nothing but the data position and the schedule."""

import copy
import math
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from engine import AMPTrainer, SimpleTrainer, hooks
from engine.parallel import Objective
from engine.recovery import Recovery
from engine.recovery.spikes import RecentValues
from engine.utils import InputError
from engine.utils.errors import RunError
from engine.utils.tensors import digest
from tests.planted import DEVICES, JOB_DEVICES, incidents_of, outline, plant, planting, slow
from tests.runs import CUDA, assert_same_bits
from tests.trainers import toy_trainer, trainer_with

SKIP = ("RECOVERY.NON_FINITE", "skip", "RECOVERY.SPIKE_SIGMAS", 10)
OPTIMIZERS = {
    "fused SGD": lambda p: torch.optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.1, fused=True),
    "fused AdamW": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    "RMSprop": lambda p: torch.optim.RMSprop(p, 0.001),
}


class Cached(nn.Module):
    """Has a buffer that it replaces in each pass, and one that grows after a NaN."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("table", torch.zeros(2))
        self.length = 2

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().float().mean()
        if len(x) > 16:
            self.length, self.table = len(x), x.new_zeros(len(x), dtype=torch.float32)
        assert len(self.table) == self.length
        return x


def network(device):
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), Cached(), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)
    return nn.Sequential(*layers).to(device)


def batches(count):
    generator = torch.Generator().manual_seed(1)
    return [
        [torch.randn(16, 4, generator=generator), torch.randn(16, 1, generator=generator)]
        for _ in range(count)
    ]


def trained(data, device, optimizer, kind=SimpleTrainer, **options):
    model = network(device)
    trainer = kind(
        model, data, OPTIMIZERS[optimizer](model.parameters()), loss_fn=F.mse_loss, **options
    )
    trainer.register_hooks([hooks.EMA(0.9, warmup=True)])
    trainer.train(0, len(data))
    return trainer


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("precision", [torch.float32, torch.float16])
def test_the_result_is_that_of_a_run_without_the_bad_batches(device, optimizer, precision):
    good = batches(30)
    data = copy.deepcopy(good)
    for at, size, factor in [(0, 16, math.nan), (7, 16, math.inf), (12, 20, math.nan), (28, 16, 9)]:
        data.insert(at, [torch.ones(size, 4) * factor, torch.ones(size, 1) * factor])
    recovery = Recovery(non_finite="skip", spike_sigmas=20)

    def options():
        if precision == torch.float32:
            return {}
        scaler = torch.amp.GradScaler(device, init_scale=8)
        return {"kind": AMPTrainer, "precision": precision, "grad_scaler": scaler}

    trainer = trained(data, device, optimizer, recovery=recovery, **options())
    expected = trained(good, device, optimizer, **options())

    assert outline(recovery.incidents.records) == [
        *((at, "non_finite", "skip") for at in (0, 7, 12)),
        (28, "spike", "skip"),
    ]
    same = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(trainer.model.state_dict(), expected.model.state_dict(), **same)
    states = (each.optimizer.state_dict()["state"] for each in (trainer, expected))
    torch.testing.assert_close(*states, **same)
    ours, theirs = (each.hooks[0].state_dict() for each in (trainer, expected))
    assert ours["updates"] == theirs["updates"]
    torch.testing.assert_close(ours["average"], theirs["average"], rtol=1e-5, atol=1e-6)
    assert trainer.precision.state_dict().get("scale") == (8 if options() else None)


@pytest.mark.parametrize("device", DEVICES)
def test_a_scalers_overflows_are_no_incidents_until_it_has_no_scale_left(device):
    def train(recovery, gradient_factor):
        model, scaler = network(device), torch.amp.GradScaler(device, init_scale=2.0**22)
        model[0].weight.register_hook(lambda gradient: gradient * gradient_factor)
        optimizer = OPTIMIZERS["fused AdamW"](model.parameters())
        options = {"grad_scaler": scaler, "precision": torch.float16, "loss_fn": F.mse_loss}
        AMPTrainer(model, batches(5), optimizer, recovery=recovery, **options).train(0, 24)
        return model.state_dict(), scaler.get_scale()

    recovery = Recovery(non_finite="skip", spike_sigmas=20, max_skips=3)
    weights, scale = train(recovery, 1)
    assert scale < 2**19 and not recovery.incidents.records
    torch.testing.assert_close((weights, scale), train(None, 1), rtol=0, atol=0)
    train(recovery, math.nan)
    assert outline(recovery.incidents.records) == [(at, "non_finite", "skip") for at in (22, 23)]


def test_the_later_objectives_of_a_step_are_skipped_too():
    first, second = nn.Linear(1, 1), nn.Linear(1, 1)
    model, before = nn.ModuleList([first, second]), second.weight.item()
    losses = (lambda x: first(x).sum() * math.nan), (lambda x: second(x).sum())
    objectives = [
        Objective(loss, torch.optim.SGD(part.parameters()), [part], name)
        for loss, part, name in zip(losses, model, "ab", strict=True)
    ]
    recovery = Recovery(non_finite="skip", max_skips=3)
    with pytest.raises(RunError, match="3 steps in a row were skipped, from iteration 0"):
        SimpleTrainer(model, [torch.ones(1)], objectives, recovery=recovery).train(0, 9)
    assert second.weight.item() == before and first.weight.isfinite().all()
    assert [each.get("objective") for each in recovery.incidents.records] == [*"aaa", None]


@pytest.mark.parametrize("seed", range(3))
def test_spikes_are_found_in_falling_noisy_values_and_nothing_else_is(seed):
    draw, recent, found = random.Random(seed), RecentValues(), []
    spikes = sorted(draw.sample(range(1, 600), 12))
    for step in range(600):
        values = [(0.5 + 3 * 0.99**step) * draw.lognormvariate(0, 0.2) for _ in range(2)]
        values[step % 2] *= 1000 if step in spikes else 1
        found += [step] if recent.check(torch.tensor(values), 8) else []
    assert found == spikes


def test_a_first_loss_of_nearly_zero_makes_no_later_one_a_spike():
    recent = RecentValues()
    found = [bool(recent.check(torch.tensor([each, each]), 8)) for each in [1e-9] + [1.0] * 30]
    assert not any(found)


def test_a_plateau_scheduler_does_not_see_skipped_spikes():
    model, data = nn.Linear(1, 1), [[torch.ones(1), torch.ones(1) * y] for y in (5, 5, 1e6, 5)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    recovery = Recovery(spike_sigmas=10)
    trainer = SimpleTrainer(model, data, optimizer, loss_fn=F.mse_loss, recovery=recovery)
    trainer.register_hooks([hooks.LRScheduler(optimizer, scheduler)])
    trainer.train(0, 16)
    assert len(recovery.incidents.records) == 4 and optimizer.param_groups[0]["lr"] == 0.01


def test_an_own_step_that_would_skip_nothing_is_refused():
    class OwnStep(SimpleTrainer):
        def run_step(self):
            self.next_batches()

    with pytest.raises(InputError, match="own run_step does not call"):
        toy_trainer(kind=OwnStep, recovery=Recovery(non_finite="skip")).train(0, 3)


# Jobs

PLANTED = (
    plant("nan", 3, rank=1),
    plant("nan", 12, 13, phase="backward"),
    plant("huge", 26, phase="backward", rank=1),
    {"NAME": "EMA"},
)
FAULTS = planting(*PLANTED)
FOUND = [*((at, "non_finite", "skip") for at in (3, 12, 13)), (26, "spike", "skip")]


def check_unchanged(iterations, args):
    """Trains, and checks on each rank that these steps change no tensor, and that the rest do."""
    states = []

    def compare(trainer):
        strategy, ema = trainer.strategy, next(h for h in trainer.hooks if type(h) is hooks.EMA)
        optimizer = strategy.optimizer_state(trainer.optimizer)["state"]
        states.append(digest([strategy.model_state(trainer.model), optimizer, ema.state_dict()]))
        assert trainer.iter < 1 or (states[-1] == states[-2]) == (trainer.iter in iterations)

    trainer_with(args, hooks.CallbackHook(after_step=compare)).train()


@pytest.mark.parametrize("device", JOB_DEVICES)
@pytest.mark.parametrize("strategy", ["ddp", slow("zero"), slow("fsdp")])
def test_all_ranks_skip_together(run, strategy, device):
    words = (*SKIP, *FAULTS, "PARALLEL.STRATEGY", strategy, "SOLVER.OPTIMIZER", "AdamW")
    words += ("MODEL.DEVICE", device, "SOLVER.BASE_LR", 0.01, "SOLVER.MAX_ITER", 30)
    run.train(*words, ranks=2, main=partial(check_unchanged, {3, 12, 13, 26}))
    records = incidents_of(run)
    assert outline(records) == FOUND
    assert (records[0]["rank"], records[0]["loss"], records[1]["grad_norm"]) == (1, "nan", "nan")
    assert run.output.count("so the step is skipped") == len(FOUND)


def test_the_stages_of_a_pipeline_skip_together(run):
    words = ("--config-file", "quickstart/digits.yaml", "PARALLEL.STRATEGY", "pipeline")
    faults = planting(
        plant("nan", 3, phase="backward"), plant("nan", 5, rank=1, layer=2), {"NAME": "EMA"}
    )
    words += (*SKIP, *faults, "SOLVER.MAX_ITER", 8, "MODEL.DEVICE", "cpu")
    run.train(*words, ranks=2, main=partial(check_unchanged, {3, 5}))
    assert outline(incidents_of(run)) == [(3, "non_finite", "skip"), (5, "non_finite", "skip")]


@pytest.mark.parametrize("device", JOB_DEVICES)
@pytest.mark.slow
def test_a_resumed_run_has_the_same_bits_and_incidents(new_run, device):
    words = (*SKIP, *FAULTS, "MODEL.DEVICE", device, "DETERMINISTIC", True)
    unbroken, run = new_run("unbroken").train(*words, ranks=2), new_run()

    fault = {"NAME": "Fault", "what": "raise", "at": 27}
    run.train(*words, *planting(*PLANTED, fault), ranks=2, expect=1)
    run.train(*words, "--resume", ranks=2)
    assert run.starts() == [0, 20]
    assert_same_bits(run, unbroken)
    assert incidents_of(run) == incidents_of(unbroken)


def test_on_clean_data_skipping_changes_no_bit(run, unbroken):
    assert_same_bits(run.train(*SKIP), unbroken())
    assert incidents_of(run) == []
    assert not (unbroken().folder / "incidents.json").exists()


@pytest.mark.parametrize("words", [(), ("RECOVERY.SPIKE_SIGMAS", 10)], ids=["default", "spikes"])
def test_by_default_a_nan_stops_the_run_and_the_message_says_what_to_do(run, words):
    run.train(*planting(plant("nan", 13, rank=1)), *words, ranks=2, expect=1)
    assert "RECOVERY.NON_FINITE skip" in run.output
    assert outline(incidents_of(run)) == [(13, "non_finite", "stop")]


@pytest.mark.cuda
def test_a_streak_that_is_read_late_stops_the_run_for_the_same_reason(run):
    words = (*SKIP, *CUDA, "RECOVERY.MAX_SKIPS", 2, "LOG_PERIOD", 20)
    run.train(*words, *planting(plant("nan", 3, 4, 5, 6)), expect=1)
    assert "2 steps in a row were skipped, from iteration 3" in run.output
    assert [each["action"] for each in incidents_of(run)] == ["skip", "skip", "stop"]
