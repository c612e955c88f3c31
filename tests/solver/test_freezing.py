"""Freezing and unfreezing in mid-run, against a plain loop and through a resume."""

import logging

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from engine import HookBase, SimpleTrainer, comm, create_ddp_model, hooks
from engine.checkpoint import DetectionCheckpointer
from engine.parallel import Objective, build_strategy, unwrap_model
from engine.solver import build_lr_scheduler, build_optimizer
from engine.solver.build import complete_optimizer
from engine.utils import InputError
from tests.parallel.training import (
    Checks,
    Layers,
    assert_same_bits,
    config,
    final,
    own_shares,
    random_batches,
    refusal,
    under,
)

STEPS, UNFREEZE_AT, FREEZE_AT = 8, 2, 4
BATCHES = random_batches(5, steps=STEPS, size=24)
SETTINGS = {
    "MODEL.DEVICE": "cpu",
    "SOLVER.BASE_LR": 0.2,
    "SOLVER.WEIGHT_DECAY": 0.1,
    "SOLVER.MAX_ITER": STEPS,
    "SOLVER.WARMUP_ITERS": 0,
    "SOLVER.STEPS": (1, 5),
    "SOLVER.GAMMA": 0.5,
    "SOLVER.CLIP_GRADIENTS.ENABLED": True,
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": "full_model",
    "SOLVER.CLIP_GRADIENTS.CLIP_VALUE": 0.3,
    "PARALLEL.DDP.BUCKET_CAP_MB": 0.0002,
    "PARALLEL.PIPELINE.CHUNKS": 3,
}


def network():
    """The first two layers start frozen."""
    torch.manual_seed(0)
    later = [nn.Tanh(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 3)]
    model = Layers(nn.Linear(5, 9), nn.LayerNorm(9), *later)
    model.layers[:2].requires_grad_(False)
    return model


def change(model, iteration):
    if iteration == UNFREEZE_AT:
        model.layers[:2].requires_grad_(True)
    if iteration == FREEZE_AT:
        model.layers[3].requires_grad_(False)


def by_hand(how):
    """torch's SGD with every parameter from the start, in this process alone."""
    model = network()
    decay, scale = (0 if how == "default" else 0.1), (0.25 if "adds" in how else 1)
    groups = [
        {"params": model.layers[2:].parameters(), "scale": 1},
        {"params": model.layers[0].parameters(), "scale": scale},
        {"params": model.layers[1].parameters(), "scale": scale, "weight_decay": decay},
    ]
    optimizer = torch.optim.SGD(groups, momentum=0.9, weight_decay=0.1)
    for iteration, batch in enumerate(BATCHES):
        change(model, iteration)
        for group in optimizer.param_groups:
            group["lr"] = 0.2 * group["scale"] * 0.5 ** ((iteration >= 1) + (iteration >= 5))
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    return model.state_dict()


class Change(HookBase):
    def __init__(self, how):
        self.how, self.has_added = how, False

    def before_train(self):
        if self.how == "adds again":
            unwrap_model(self.trainer.model).layers[:2].requires_grad_(False)

    def before_step(self):
        model, iteration = unwrap_model(self.trainer.model), self.trainer.iter
        change(model, iteration)
        is_due = iteration == UNFREEZE_AT or (self.how == "adds again" and iteration > UNFREEZE_AT)
        if "adds" in self.how and is_due and not self.has_added:
            self.has_added = True
            group = {"params": model.layers[:2].parameters(), "lr": 0.05}
            self.trainer.optimizer.add_param_group(group)


class Batches:
    """Two micro-batches for each step, from any step on."""

    def __init__(self, start):
        shares = own_shares(BATCHES[start:])
        self.batches = [[field.chunk(2)[i] for field in share] for share in shares for i in (0, 1)]

    def __iter__(self):
        return iter(self.batches)

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def train(folder, how, settings=(), wrap=None, resume_from=None, start=0):
    cfg = config(SETTINGS | dict(settings))
    model = (wrap or build_strategy(cfg).prepare)(network())
    if how == "has all":
        own = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=0.1)
        optimizer = complete_optimizer(cfg, model, own)
    else:
        optimizer = build_optimizer(cfg, model)
    trainer = SimpleTrainer(model, Batches(start), optimizer, accumulate_steps=2)
    checkpointer = DetectionCheckpointer(model, folder, trainer=trainer)
    trainer.register_hooks(
        [
            hooks.LRScheduler(scheduler=build_lr_scheduler(cfg, optimizer)),
            Change(how),
            hooks.EMA(0.5),
            hooks.GradNorm(period=1),
            hooks.PeriodicCheckpointer(checkpointer, 1),
        ]
    )
    if resume_from:
        checkpointer.load(str(resume_from / f"model_{start - 1:07d}.pth"))
    trainer.train(start, STEPS)
    return trainer


def check(folder, how, settings=(), wrap=None, resumes=(3, 5)):
    trainer = train(folder / "whole", how, settings, wrap)
    found = dict(final(folder / "whole")["model"])
    torch.testing.assert_close(found, dict(by_hand(how)), atol=1e-5, rtol=0)
    latest = trainer.storage.latest()
    assert latest["grad_norm/layers.0.weight"][1] == STEPS - 1
    assert latest["grad_norm/layers.3.weight"][1] == FREEZE_AT - 1
    for start in resumes:
        train(folder / str(start), how, settings, wrap, folder / "whole", start)
        assert_same_bits(folder / str(start), folder / "whole")


@pytest.mark.parametrize("how", ["default", "has all", "adds", "adds again"])
def test_one_rank_follows_the_plain_loop_and_resumes_exactly(tmp_path, how):
    check(tmp_path, how, resumes=range(1, STEPS))


def with_a_hook(model):
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.0002)
    ddp.calls = []

    def hook(calls, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    ddp.register_comm_hook(ddp.calls, hook)
    return ddp


GLOO = {"PARALLEL.DDP.SHARED_MEMORY": False}
CASES = {
    "shared memory": ("default", {}),
    "gloo": ("adds again", GLOO),
    "zero": ("adds", under("zero") | GLOO),
    "fsdp": ("default", under("fsdp")),
    "pipeline": ("default", under("pipeline") | {"PARALLEL.PIPELINE.BALANCE": (2, 2, 2)}),
    "torch's DDP": ("has all", {}, with_a_hook),
}
MORE_CASES = {
    "create_ddp_model": ("default", {}, create_ddp_model),
    "static graph": ("default", GLOO | {"PARALLEL.DDP.STATIC_GRAPH": True}),
    "unused parameters": ("default", GLOO | {"PARALLEL.DDP.FIND_UNUSED_PARAMETERS": True}),
    "compiled": ("default", {}, lambda m: torch.compile(create_ddp_model(m), backend="eager")),
    "recomputed": ("default", {"MODEL.ACTIVATION_CHECKPOINTING": True}),
    **{
        f"{strategy}, {how}": (how, under(strategy) | {"PARALLEL.PIPELINE.BALANCE": (1, 3, 2)})
        for strategy in ("ddp", "zero", "fsdp", "pipeline")
        for how in ("default", "has all", "adds", "adds again")
    },
}
on_three_ranks, at_length = Checks(3), Checks(3)


@on_three_ranks.each(*CASES)
def follows_the_plain_loop_and_resumes_exactly(folder, case):
    check(folder, *CASES[case], resumes=[5])


@at_length.each(*MORE_CASES)
def resumes_exactly_around_each_change(folder, case):
    check(folder, *MORE_CASES[case], resumes=[2, 3, 4, 5])


@on_three_ranks
def a_users_communication_hook_stays(folder):
    trainer = train(folder, "default", wrap=with_a_hook)
    trainer.model.calls.clear()
    trainer.model(BATCHES[0]).backward()
    assert trainer.model.calls


@on_three_ranks
def a_change_on_one_rank_is_refused(folder):
    model = network()
    trainer = SimpleTrainer(model, Batches(0), torch.optim.SGD(model.parameters(), 0.1))
    trainer.register_hooks([Change("has all")] if comm.is_main_process() else [])
    assert "frozen: layers.0.bias" in refusal(trainer.train, 0, STEPS)


class TwoNetworks(nn.Module):
    """Each loss freezes the other network, as GAN code often does."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.maker = network()
        self.critic = nn.Linear(3, 1)

    def loss(self, batch, of_critic):
        self.critic.requires_grad_(of_critic)
        return self.critic(self.maker.layers(batch[0])).sub(int(of_critic)).square().mean()

    def objectives(self, build):
        return [
            Objective(lambda b: self.loss(b, True), build(self.critic), [self.critic], "critic"),
            Objective(lambda b: self.loss(b, False), build(self.maker), [self.maker], "maker"),
        ]


@on_three_ranks
def several_networks_stay_equal_and_resume_exactly(folder):
    def run(start):
        cfg = config(SETTINGS | GLOO)
        model = build_strategy(cfg).prepare(TwoNetworks())
        objectives = model.objectives(lambda part: build_optimizer(cfg, part))
        trainer = SimpleTrainer(model, Batches(start), objectives, accumulate_steps=2)
        checkpointer = DetectionCheckpointer(model, folder / str(start), trainer=trainer)
        changing = hooks.CallbackHook(before_step=lambda t: change(model.maker, t.iter))
        trainer.register_hooks([changing, hooks.PeriodicCheckpointer(checkpointer, 5)])
        checkpointer.load(str(folder / "0" / "model_0000004.pth") if start else "")
        trainer.train(start, STEPS)
        weights = comm.all_gather(model.state_dict())
        torch.testing.assert_close(weights[0], weights[2], rtol=0, atol=0)
        assert not torch.equal(model.maker.layers[0].weight, network().layers[0].weight)

    run(0)
    run(5)
    assert_same_bits(folder / "0", folder / "5")


test_on_three_ranks = on_three_ranks.as_test()
test_every_combination = pytest.mark.slow(at_length.as_test())


def plain_trainer(optimizer_of, *extra_hooks):
    model = network()
    trainer = SimpleTrainer(model, BATCHES, optimizer_of(model))
    trainer.register_hooks(extra_hooks)
    return trainer


def head_only(model):
    return torch.optim.SGD(model.layers[2:].parameters(), 0.1, momentum=0.9)


def test_an_unfrozen_parameter_without_an_optimizer_gets_one_warning(caplog):
    logging.getLogger("engine").addHandler(caplog.handler)
    plain_trainer(head_only, Change("lacks")).train(0, STEPS)
    (warning,) = {r for r in caplog.records if r.levelno == logging.WARNING}
    assert "not be trained: layers.0.weight, layers.0.bias" in warning.getMessage()


def test_an_override_of_the_step_may_unfreeze_before_it_calls_the_base_class():
    class Unfreezing(SimpleTrainer):
        def run_step(self):
            self.model.requires_grad_(True)
            return super().run_step()

    model = network()
    Unfreezing(model, BATCHES, build_optimizer(config(SETTINGS), model)).train(0, 1)
    assert not torch.equal(model.layers[0].weight, network().layers[0].weight)


def test_an_optimizer_of_named_parameters_gets_its_added_group_back():
    def named(model):
        return torch.optim.SGD(model.layers[2:].named_parameters(), 0.1)

    first, second = plain_trainer(named), plain_trainer(named)
    first.train(0, 1)
    first.optimizer.add_param_group({"params": first.model.layers[0].named_parameters(), "lr": 1})
    second.load_state_dict(first.state_dict())
    assert second.optimizer.state_dict() == first.optimizer.state_dict()


def test_a_step_that_keeps_zeroed_gradients_does_not_move_frozen_weights():
    class Zeroing(torch.optim.SGD):
        def zero_grad(self):
            super().zero_grad(set_to_none=False)

    trainer = plain_trainer(lambda m: Zeroing(m.parameters(), 0.1, 0.9), Change("has all"))
    trainer.train(0, FREEZE_AT)
    before = trainer.model.layers[3].weight.clone()
    trainer.train(FREEZE_AT, STEPS)
    assert torch.equal(trainer.model.layers[3].weight, before)


@pytest.mark.parametrize("name", ["AdamW", "Muon", "RMSprop"])
@pytest.mark.parametrize("how", ["default", "adds"])
def test_other_default_optimizers_train_unfrozen_parameters_and_resume(tmp_path, name, how):
    settings = {"SOLVER.OPTIMIZER": name}
    trainer = train(tmp_path / "whole", how, settings)
    for name, parameter in network().layers[:2].named_parameters():
        assert not torch.equal(trainer.model.layers.get_parameter(name), parameter)
    train(tmp_path / "resumed", how, settings, None, tmp_path / "whole", 5)
    assert_same_bits(tmp_path / "resumed", tmp_path / "whole")


def test_a_new_base_rate_reaches_the_groups_that_did_not_choose_their_own(tmp_path):
    for how, expected in (("default", [0.1, 0.1, 0.1]), ("adds", [0.1, 0.0125])):
        train(tmp_path / how, how)
        trainer = train("", how, {"SOLVER.BASE_LR": 0.4}, None, tmp_path / how, 3)
        assert [group["lr"] for group in trainer.optimizer.param_groups] == pytest.approx(expected)


def test_a_launch_that_is_built_with_other_frozen_layers_is_refused(tmp_path):
    train(tmp_path, "default")
    for layer, flag, message in (
        (0, True, "also has layers.0.weight"),
        (5, False, "lacks layers.5"),
    ):

        def wrap(model, layer=layer, flag=flag):
            model.layers[layer].requires_grad_(flag)
            return model

        with pytest.raises(InputError, match=message):
            train("", "default", {}, wrap, tmp_path, 1)
