import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from engine.solver.lean import LEAN_VERSIONS, SGD
from engine.solver.optimizers import make_optimizer, optimizer_class

CASES = [
    (torch.optim.SGD, {"momentum": 0.9, "fused": True}),
    (torch.optim.SGD, {"momentum": 0.9, "fused": True, "nesterov": True, "maximize": True}),
    (torch.optim.SGD, {"momentum": 0.9, "fused": True, "dampening": 0.5}),
    (torch.optim.SGD, {"momentum": 0.9}),
    (torch.optim.SGD, {"fused": True}),
    (torch.optim.Adam, {"fused": True, "amsgrad": True}),
    (torch.optim.AdamW, {"fused": True}),
    (torch.optim.AdamW, {}),
]


def trained(kind, settings, how):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 2))
    groups = [{"params": model[0].parameters(), "lr": 0.03}, {"params": model[2].parameters()}]
    optimizer = kind(groups, lr=0.01, weight_decay=0.1, **settings)
    scaler = torch.amp.GradScaler("cpu", enabled=how == "scaler")
    for step in range(4):
        batch = torch.randn(3, 5)

        def closure(batch=batch, step=step):
            optimizer.zero_grad(set_to_none=step != 2)
            scaler.scale(model(batch).square().mean()).backward()

        if how == "closure":
            optimizer.step(closure)
        else:
            closure()
            scaler.step(optimizer)
            scaler.update()
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize("how", ["plain", "closure", "scaler"])
@pytest.mark.parametrize(("kind", "settings"), CASES)
def test_weights_and_state_have_the_bits_of_torchs_own_optimizer(kind, settings, how):
    ours, theirs = trained(LEAN_VERSIONS[kind], settings, how), trained(kind, settings, how)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.fixture
def optimizer():
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    return SGD([weight], lr=1, momentum=0.5, fused=True)


@pytest.mark.parametrize(
    ("register", "seen"),
    [
        (SGD.register_step_pre_hook, 0),
        (SGD.register_step_post_hook, -1),
        (lambda _, hook: register_optimizer_step_pre_hook(hook), 0),
        (lambda _, hook: register_optimizer_step_post_hook(hook), -1),
    ],
)
def test_each_kind_of_hook_runs_once_in_its_place(optimizer, register, seen):
    calls = []
    with register(optimizer, lambda own, *_: calls.append(own.param_groups[0]["params"][0].item())):
        optimizer.step()
    assert calls == [seen]


def test_a_profiler_sees_the_step(optimizer):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert [event.name for event in profile.events()].count("Optimizer.step#SGD.step") == 1


def test_copies_go_on_from_the_same_state(optimizer):
    optimizer.step()
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        (weight,) = twin.param_groups[0]["params"]
        weight.grad = torch.ones(1)
        twin.step()
        assert weight.item() == -2.5


def test_momentum_may_be_switched_on_later():
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    optimizer = SGD([weight], lr=1, fused=True)
    optimizer.step()
    optimizer.param_groups[0]["momentum"] = 0.5
    optimizer.step()
    optimizer.step()
    assert weight.item() == -3.5


@pytest.mark.parametrize(
    ("kind", "name"),
    [("SGD", "SGD"), ("Adam", "Adam"), ("AdamW", "AdamW"), ("Muon", "_SideBySide")],
)
def test_optimizers_keep_the_class_names_that_released_checkpoints_record(kind, name):
    groups = [{"params": list(nn.Linear(2, 2).parameters())}]
    optimizer = make_optimizer(optimizer_class(kind), groups, {"lr": 0.1, "weight_decay": 0.0})
    assert type(optimizer).__name__ == name
