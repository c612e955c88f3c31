import copy
import logging
import math

import pytest
import torch
from fvcore.common import param_scheduler as fvcore
from torch import nn
from torch.nn import functional as F

from engine import DefaultTrainer, SimpleTrainer, hooks
from engine.config import get_cfg
from engine.solver import LRMultiplier, WarmupParamScheduler, build_lr_scheduler, build_optimizer
from engine.solver.build import complete_optimizer
from engine.utils import InputError
from tests.trainers import toy_trainer

OPTIMIZERS = [
    name
    for name, value in vars(torch.optim).items()
    if isinstance(value, type) and name not in ("Optimizer", "SparseAdam")
]


def config(**solver):
    cfg = get_cfg()
    cfg.merge_from_other_cfg({"SOLVER": solver})
    return cfg


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Linear(8, 1))


def rates(**solver):
    cfg = config(BASE_LR=2.0, MAX_ITER=20, **solver)
    optimizer = build_optimizer(cfg, network())
    scheduler = build_lr_scheduler(cfg, optimizer)
    found = []
    for _ in range(20):
        found.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    return found


def test_multi_step_schedule_with_linear_warm_up():
    expected = [0.2, 0.65, 1.1, 1.55] + [2] * 6 + [1] * 5 + [0.5] * 5
    found = rates(WARMUP_ITERS=4, WARMUP_FACTOR=0.1, STEPS=(10, 15, 99), GAMMA=0.5)
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("rescale", [False, True])
def test_cosine_schedule_with_constant_warm_up(rescale):
    found = rates(
        LR_SCHEDULER_NAME="WarmupCosineLR",
        BASE_LR_END=0.5,
        WARMUP_ITERS=5,
        WARMUP_METHOD="constant",
        RESCALE_INTERVAL=rescale,
    )
    shares = [(step - 5) / 15 if rescale else step / 20 for step in range(5, 20)]
    assert found == pytest.approx(
        [0.002] * 5 + [1.25 + 0.75 * math.cos(math.pi * s) for s in shares]
    )


COSINE, LINEAR = fvcore.CosineParamScheduler(1, 0.25), fvcore.LinearParamScheduler(1, 0.25)
CONSTANT = fvcore.ConstantParamScheduler(0.5)


@pytest.mark.parametrize(
    ("schedule", "end"),
    [
        (COSINE, 0.25),
        (LINEAR, 0.25),
        (WarmupParamScheduler(COSINE, 0.1, 0.3), 0.25),
        (WarmupParamScheduler(COSINE, 0.1, 0.3, rescale_interval=True), 0.25),
        # These are not defined at the end, so they keep their last value.
        (CONSTANT, 0.5),
        (fvcore.StepParamScheduler(10, [1, 0.5]), 0.5),
        (fvcore.CompositeParamScheduler([LINEAR, CONSTANT], [0.5, 0.5], ["rescaled"] * 2), 0.5),
        (WarmupParamScheduler(COSINE, 0, 1, rescale_interval=True), 0.9),
    ],
)
def test_a_schedule_reaches_its_end_value_and_stays_there(schedule, end):
    optimizer = torch.optim.SGD(network().parameters(), 1.0)
    scheduler, found = LRMultiplier(optimizer, schedule, 10), []
    for _ in range(13):
        found.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert found == [schedule(step / 10) for step in range(10)] + [end] * 3


@pytest.mark.parametrize("base_lr", [1.0, 0.5])
def test_a_run_that_ended_at_a_rate_of_zero_goes_on_with_a_longer_schedule(base_lr):
    def trainer(rate, length):
        made = toy_trainer()
        made.optimizer.param_groups[0]["lr"] = rate / 100
        scheduler = LRMultiplier(made.optimizer, fvcore.LinearParamScheduler(1, 0), length)
        made.register_hooks([hooks.LRScheduler(scheduler=scheduler)])
        return made

    first, second = trainer(1.0, 2), trainer(base_lr, 4)
    first.train(0, 2)
    assert first.optimizer.param_groups[0]["lr"] == 0
    second.load_state_dict(first.state_dict())
    second.train(2, 4)
    found = [rate for rate, _ in second.storage.history("lr").values()]
    assert found[2:] == pytest.approx([base_lr / 200, base_lr / 400])


def test_fixed_gamma_schedule():
    found = rates(LR_SCHEDULER_NAME="WarmupStepWithFixedGammaLR", WARMUP_ITERS=0, GAMMA=0.5)
    assert found == pytest.approx([2] * 5 + [1] * 5 + [0.5] * 5 + [0.25] * 5)


def test_a_warm_up_longer_than_the_run_rises_to_its_end():
    assert rates(WARMUP_FACTOR=0) == pytest.approx([step / 10 for step in range(20)])


def test_norms_and_biases_get_their_own_settings_and_frozen_weights_none():
    model = network()
    model[2].weight.requires_grad_(False)
    cfg = config(BASE_LR=1, WEIGHT_DECAY=0.3, WEIGHT_DECAY_NORM=0.2, BIAS_LR_FACTOR=2)
    names = {parameter: name for name, parameter in model.named_parameters()}
    groups = build_optimizer(cfg, model).param_groups
    assert {names[p]: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]} == {
        "0.weight": (1, 0.3),
        "0.bias": (2, 0.3),
        "1.weight": (1, 0.2),
        "1.bias": (2, 0.2),
        "2.bias": (2, 0.3),
    }
    assert all(group["fused"] for group in groups)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_torch_optimizer_trains_and_resumes(name):
    def trainer():
        model = network()
        batch = torch.randn(16, 3), torch.randn(16, 1)
        optimizer = build_optimizer(config(OPTIMIZER=name, BASE_LR=0.01), model)
        return SimpleTrainer(model, [batch], optimizer, loss_fn=F.mse_loss)

    whole, first, second = trainer(), trainer(), trainer()
    whole.train(0, 6)
    losses = whole.storage.history("total_loss").values()
    assert losses[-1][0] < losses[0][0]
    first.train(0, 3)
    second.model.load_state_dict(first.model.state_dict())
    second.load_state_dict(first.state_dict())
    second.train(3, 6)
    torch.testing.assert_close(second.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["SparseAdam", "SGD"])
def test_sparse_gradients(name):
    model = nn.Embedding(5, 2, sparse=True)
    before = model.weight.detach().clone()
    clip = {"ENABLED": True, "CLIP_TYPE": "full_model"}
    optimizer = build_optimizer(config(OPTIMIZER=name, WEIGHT_DECAY=0, CLIP_GRADIENTS=clip), model)
    model(torch.tensor([1, 3])).sum().backward()
    optimizer.step()
    assert model.weight.ne(before).any(1).tolist() == [False, True, False, True, False]


def test_fused_sgd_copes_with_a_parameter_that_gets_its_first_gradient_late():
    model, reference = network(), network()
    plain = torch.optim.SGD(reference.parameters(), 0.1, momentum=0.9)
    fused = build_optimizer(config(BASE_LR=0.1, WEIGHT_DECAY=0), model)
    for net, optimizer in ((model, fused), (reference, plain)):
        for depth in (1, 3, 3):
            optimizer.zero_grad()
            net[:depth](torch.ones(2, 3)).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("scaled", [False, True])
def test_a_users_own_loop_clips_the_true_gradients_once(scaled):
    model = network()
    before = copy.deepcopy(model)
    clip = {"ENABLED": True, "CLIP_TYPE": "full_model", "CLIP_VALUE": 0.25}
    optimizer = build_optimizer(config(BASE_LR=1, WEIGHT_DECAY=0, CLIP_GRADIENTS=clip), model)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    scaler.scale(model(torch.ones(2, 3)).sum()).backward()
    scaler.step(optimizer)
    moves = [
        (new - old).flatten()
        for new, old in zip(model.parameters(), before.parameters(), strict=True)
    ]
    assert torch.cat(moves).norm().item() == pytest.approx(0.25, rel=1e-4)


# Each clipping by norm multiplies by `limit / (norm + 1e-6)`, so a second one halves the gradient.
LIMIT = 1e-6
SGD = torch.optim.SGD


class Limited(SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], LIMIT)
        super().step(closure)


def from_a_closure():
    def clipper(parameters):
        nn.utils.clip_grad_norm_(parameters, LIMIT)

    def step(self, closure=None):
        clipper(self.param_groups[0]["params"])
        super(type(self), self).step(closure)

    return type("Made", (SGD,), {"step": step})


class Disguised(SGD):
    def step(self):
        [weight] = self.param_groups[0]["params"]
        weight.grad *= LIMIT / weight.grad.norm()
        super().step()


class Plain(SGD):
    def step(self):
        super().step()


class ClipModelOptimizer(SGD):
    clips_gradients = False

    def step(self):
        super().step()


class ThirdPartyWithClipOption(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        [weight] = self.param_groups[0]["params"]
        weight.data -= weight.grad.clip(-100, 100)


@pytest.mark.parametrize(
    ("kind", "is_guessed"),
    [
        (Limited, True),
        (type("Inherits", (Limited,), {}), True),
        (from_a_closure(), True),
        (type("WithGradientClip", (Disguised,), {"step": lambda self: Disguised.step(self)}), True),
        (type("Declared", (Disguised,), {"clips_gradients": True}), False),
        (SGD, False),
        (Plain, False),
        (type("ClipModelSGD", (Plain,), {}), False),
        (ThirdPartyWithClipOption, False),
        (ClipModelOptimizer, False),
    ],
)
def test_an_optimizer_of_ones_own_is_clipped_once(kind, is_guessed, caplog):
    model = nn.Linear(1, 1, bias=False)
    SGD(model.parameters())  # once torch has made one, `super().step()` runs the hooks too
    cfg = config(CLIP_GRADIENTS={"ENABLED": True, "CLIP_TYPE": "norm", "CLIP_VALUE": LIMIT})
    with caplog.at_level(logging.INFO, "engine"):
        optimizer = complete_optimizer(cfg, model, kind(model.parameters(), 1.0))
    assert caplog.text.count("appears to clip") == is_guessed
    nn.init.zeros_(model.weight)
    for steps in (1, 2):
        model.weight.grad = torch.ones(1, 1)
        optimizer.step()
        assert -model.weight.item() / LIMIT == pytest.approx(steps, rel=1e-4)


def test_a_subclass_of_a_fused_optimizer_is_unscaled_and_clipped_once_also_after_an_error():
    class FailsOnce(SGD):
        def step(self, fail=False):
            if fail:
                raise MemoryError
            super().step()

    model, scaler = nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu")
    SGD(model.parameters())
    cfg = config(CLIP_GRADIENTS={"ENABLED": True, "CLIP_TYPE": "norm", "CLIP_VALUE": LIMIT})
    optimizer = complete_optimizer(cfg, model, FailsOnce(model.parameters(), 1.0, fused=True))
    with pytest.raises(MemoryError):
        optimizer.step(fail=True)
    nn.init.zeros_(model.weight)
    scaler.scale(model.weight.sum()).backward()
    scaler.step(optimizer)
    assert -model.weight.item() / LIMIT == pytest.approx(1, rel=1e-4)


def test_scaling_keeps_each_ranks_batch_and_the_samples_seen():
    cfg = config(REFERENCE_WORLD_SIZE=8, BASE_LR=0.1, MAX_ITER=5000, STEPS=(4000,))
    cfg.TEST.EVAL_PERIOD = 100
    scaled = DefaultTrainer.auto_scale_workers(cfg, 16)
    solver = scaled.SOLVER
    assert (solver.IMS_PER_BATCH, solver.BASE_LR, solver.MAX_ITER) == (32, 0.2, 2500)
    assert (solver.STEPS, solver.WARMUP_ITERS, solver.CHECKPOINT_PERIOD) == ((2000,), 500, 2500)
    assert (scaled.TEST.EVAL_PERIOD, solver.REFERENCE_WORLD_SIZE, cfg.SOLVER.MAX_ITER) == (
        50,
        16,
        5000,
    )


@pytest.mark.parametrize(
    ("solver", "message"),
    [
        ({"STEPS": (9, 3)}, "positive and rising"),
        ({"OPTIMIZER_ARGS": {"betaz": 1}}, "betaz"),
        ({"NESTEROV": True, "MOMENTUM": 0}, "Nesterov"),
    ],
)
def test_impossible_settings_are_bad_input(solver, message):
    with pytest.raises(InputError, match=message):
        rates(**solver)
