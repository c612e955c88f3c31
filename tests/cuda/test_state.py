"""Saved state returns to the device that it came from, mapped to this rank's."""

import os
from collections import deque
from typing import NamedTuple

import pytest
import torch
from torch import nn

from engine import HookBase, SimpleTrainer, comm, create_ddp_model, hooks
from engine.checkpoint import DetectionCheckpointer
from engine.utils.random_state import get_random_state, set_random_state
from engine.utils.tensors import tensors_in
from tests.runs import CUDA, two_gpus, with_hooks

pytestmark = pytest.mark.cuda


class Keeper(HookBase):
    """Takes its state back as it comes, as most users' hooks do."""

    def __init__(self, value, device):
        self.state = {
            "sum": torch.full((2,), value, device=device),
            "recent": deque([{3: (torch.full((1,), value, device=device),)}], maxlen=4),
            "on the host": torch.full((2,), value),
        }

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def described(self):
        state = self.state
        tensors = state["sum"], state["recent"][0][3][0], state["on the host"]
        return [(str(tensor.device), tensor[0].item()) for tensor in tensors]


class SharedKeeper(Keeper):
    same_on_all_ranks = True


class Loader(Keeper):
    def __iter__(self):
        return iter([[torch.ones(1, 2), torch.ones(1, 2)]])


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"scale": self.scale}

    def set_extra_state(self, state):
        self.scale = state["scale"]


def train(folder, device, resume):
    """Where the tensors of each kind of state are, after a step or after a resume."""
    model = WithExtraState(2, 2).to(device)
    model.scale = torch.ones(2, device=device)
    own, shared = (-1.0, -1.0) if resume else (1.0 + comm.get_rank(), 1.0)
    parts = Keeper(own, device), SharedKeeper(shared, device), Loader(own, device)
    other = Keeper(shared, device)
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1, device=device), fused=True)
    trainer = SimpleTrainer(create_ddp_model(model), parts[2], optimizer, loss_fn=nn.MSELoss())
    checkpointer = DetectionCheckpointer(model, folder, trainer=trainer, other=other)
    trainer.register_hooks([parts[0], hooks.PeriodicCheckpointer(checkpointer, 1)])
    extras = checkpointer.resume_or_load("", resume=resume)
    trainer.register_hooks([parts[1]])
    if resume:
        assert extras.keys() == {"iteration"}
    else:
        trainer.train(0, 1)
    devices = {str(tensor.device) for tensor in (model.scale, optimizer.param_groups[0]["lr"])}
    return [part.described() for part in (*parts, other)], devices


def expected(device, own):
    def state(value):
        return [(device, value), (device, value), ("cpu", value)]

    return [state(own), state(1.0), state(own), state(1.0)], {device}


def gpu_of(rank):
    return f"cuda:{rank % torch.cuda.device_count()}"


@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 2), (1, 2), (2, 1)])
def test_state_returns_to_each_ranks_own_gpu(run_ranks, tmp_path, before, after):
    run_ranks(train, before, tmp_path, "cuda", False, device="cuda")
    assert all(tensor.is_cpu for tensor in tensors_in(torch.load(tmp_path / "model_final.pth")))
    resumed = run_ranks(train, after, tmp_path, "cuda", True, device="cuda")
    assert resumed == [expected(gpu_of(rank), 1.0 + rank % before) for rank in range(after)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:1", marks=two_gpus)])
def test_state_follows_the_model_to_another_device(tmp_path, device):
    train(tmp_path, "cuda:0", resume=False)
    assert train(tmp_path, device, resume=True) == expected(device, 1.0)


def test_a_gpu_beside_a_model_on_the_cpu_gets_its_state_back():
    def trainer_with(hook):
        model = nn.Linear(1, 1)
        trainer = SimpleTrainer(model, [], torch.optim.SGD(model.parameters()))
        trainer.register_hooks([hook])
        return trainer

    saved = trainer_with(Keeper(1.0, "cuda")).state_dict()
    saved["ranks"][0]["hooks/Keeper"]["sum"] = torch.ones(2)  # as a file holds it
    trainer_with(hook := Keeper(0.0, "cpu")).load_state_dict(saved)
    assert hook.described()[0] == ("cuda:0", 1.0)


class Lookahead(torch.optim.SGD):
    """Its state dict has a layout of its own, and tensors that belong to no parameter."""

    def state_dict(self):
        return {"inner": super().state_dict()}

    def load_state_dict(self, state):
        super().load_state_dict(state["inner"])


@pytest.mark.parametrize("owner", ["trainer", "checkpointer"])
def test_an_optimizers_own_tensors_return_to_the_gpu(tmp_path, owner):
    def built():
        model = nn.Linear(1, 1).cuda()
        optimizer = Lookahead(model.parameters())
        saved = SimpleTrainer(model, [], optimizer) if owner == "trainer" else optimizer
        return optimizer, DetectionCheckpointer(model, tmp_path, saved=saved)

    optimizer, checkpointer = built()
    optimizer.param_groups[0]["norm"] = optimizer.state["global"] = torch.ones(2, device="cuda")
    checkpointer.save("model")
    optimizer, checkpointer = built()
    checkpointer.load(str(tmp_path / "model.pth"))
    assert optimizer.param_groups[0]["norm"].is_cuda and optimizer.state["global"].is_cuda


class Pair(NamedTuple):
    values: torch.Tensor
    count: int


@two_gpus
def test_a_pickled_object_loads_onto_the_current_gpu(tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "HOOKLINE_TRUST_CHECKPOINTS", "1")
    checkpointer = DetectionCheckpointer(nn.Linear(1, 1), tmp_path)
    checkpointer.save("model", pair=Pair(torch.ones(2, device="cuda:1", requires_grad=True), 3))
    pair = checkpointer.load(str(tmp_path / "model.pth"))["pair"]
    assert (str(pair.values.device), pair.values.requires_grad, pair.count) == ("cuda:0", True, 3)


def test_eval_only_gives_a_hook_its_state_on_the_gpu(run, monkeypatch):
    words = (*CUDA, "SOLVER.MAX_ITER", 2, *with_hooks({"NAME": "EMA"}))
    run.train(*words)
    given = []
    monkeypatch.setattr(hooks.EMA, "before_eval_only", lambda _, __, state: given.append(state))
    run.train(*words, "--eval-only", "--resume")
    assert {str(tensor.device) for tensor in tensors_in(given)} == {"cuda:0"}


@two_gpus
def test_format_1_random_state_that_counted_from_another_gpu_still_resumes():
    torch.rand(1, device="cuda:1")
    saved = get_random_state()
    assert {"cuda+0", "cuda+1"} <= saved.keys()
    following = torch.rand(4, device="cuda:1")
    torch.cuda.set_device(1)
    set_random_state(saved)
    assert torch.equal(torch.rand(4, device="cuda"), following)
