"""Models that would otherwise train wrongly, and in silence."""

import copy

import pytest
import torch
from torch import nn

from engine import SimpleTrainer, comm, create_ddp_model
from engine.checkpoint import DetectionCheckpointer
from engine.config import get_cfg
from engine.modeling.build import compile_model
from engine.parallel import Objective, Strategy
from engine.parallel.recomputing import recompute_activations
from engine.utils import InputError


def test_recomputing_finds_buffers_as_the_forward_pass_did():
    def block():
        return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 6)), nn.Tanh())

    plain = nn.Sequential(block(), block())
    for parameter in plain.parameters():
        nn.init.normal_(parameter)  # so that the power iteration is far from settled
    recomputed, inputs = copy.deepcopy(plain), torch.randn(4, 6)
    recompute_activations(recomputed)
    for model in (plain, recomputed):
        model(inputs).square().sum().backward()
    gradients = [[p.grad for p in model.parameters()] for model in (plain, recomputed)]
    torch.testing.assert_close(*gradients, rtol=0, atol=0)
    torch.testing.assert_close(plain.state_dict(), recomputed.state_dict(), rtol=0, atol=0)


def test_a_mask_built_on_meta_that_nothing_fills_is_refused():
    with torch.device("meta"):
        model = nn.Sequential(nn.BatchNorm1d(2))
        model.register_buffer("mask", torch.ones(2, 2, dtype=torch.bool))
    with pytest.raises(InputError, match="mask was built on meta"):
        Strategy().prepare(model)


def test_a_frozen_weight_may_hold_infinities(tmp_path):
    model = nn.ParameterList([nn.Parameter(torch.tensor([0, -torch.inf]), requires_grad=False)])
    DetectionCheckpointer(model, tmp_path).save("x")
    assert torch.load(tmp_path / "x.pth")["model"]["0"][1] == -torch.inf


def test_a_copy_of_a_compiled_model_runs_its_own_weights():
    class Doubler(nn.Linear):
        def forward(self, inputs):
            return 2 * super().forward(inputs)

    cfg, model = get_cfg(), Doubler(2, 2, bias=False)
    cfg.merge_from_list(["MODEL.COMPILE.ENABLED", True, "MODEL.COMPILE.BACKEND", "eager"])
    compile_model(cfg, model)
    teacher = copy.deepcopy(model)
    nn.init.zeros_(teacher.weight)
    assert model(torch.ones(2)).any() and not teacher(torch.ones(2)).any()


def train_by_objectives_without_a_config():
    def trainer(wrap):
        model = nn.ModuleList([wrap(nn.Linear(1, 1))])
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        objective = Objective(lambda x: model[0](x).sum(), optimizer, [model[0]], "only")
        return SimpleTrainer(model, [torch.full((1,), 1.0 + comm.get_rank())], [objective])

    with pytest.raises(InputError, match="'only' would not be averaged"):
        trainer(lambda network: network)
    (wrapped := trainer(create_ddp_model)).train(0, 2)
    return wrapped.model[0].weight.item()


def test_objectives_on_several_ranks_are_averaged_or_refused(run_ranks):
    first, second = run_ranks(train_by_objectives_without_a_config, 2)
    assert first == second
