import copy

import pytest
import torch
from torch import nn

from engine import HookBase, SimpleTrainer
from engine.hooks import EMA
from engine.testing import run_hook
from engine.utils import InputError


class Recorder(HookBase):
    """Keeps the weights at the start and after each step, and those that evaluations saw."""

    def before_train(self):
        self.steps, self.evaluated = [], []
        self.after_step()

        def on_forward(module, *_):
            if not module.training:
                self.evaluated.append(copy.deepcopy(module.state_dict()))

        self.handle = self.network.register_forward_hook(on_forward)

    def after_step(self):
        self.steps.append(copy.deepcopy(self.network.state_dict()))

    def after_train(self):
        vars(self).pop("handle").remove()

    @property
    def network(self):
        return getattr(self.trainer.model, "module", self.trainer.model)


class ReplaceStatistics(HookBase):
    """Gives BatchNorm a new tensor, as PreciseBN does."""

    def before_step(self):
        norm = self.trainer.model.module[1]
        norm.running_mean = norm.running_mean.clone()


@pytest.mark.parametrize("warmup", [False, True])
def test_every_rank_evaluates_rank_0s_average_of_weights_and_statistics(warmup):
    runs = run_hook([Recorder(), ReplaceStatistics(), EMA(0.4, warmup)], ranks=2, iterations=8)
    average, *steps = runs[0].hook[0].steps
    for count, weights in enumerate(steps):
        decay = min(0.4, (1 + count) / (10 + count)) if warmup else 0.4
        average = {
            name: decay * average[name] + (1 - decay) * value if value.ndim else value
            for name, value in weights.items()
        }
    for run in runs:
        torch.testing.assert_close(run.hook[0].evaluated[-1], average)


def test_training_is_untouched_and_a_resume_is_exact():
    bare = run_hook([], ranks=2)
    unbroken = run_hook(EMA(0.9, warmup=True), ranks=2)
    resumed = run_hook(EMA(0.9, warmup=True), ranks=2, resume_at=7)
    for rank in range(2):
        torch.testing.assert_close(resumed[rank].weights, bare[rank].weights, rtol=0, atol=0)
        assert resumed[rank].metrics["toy/error"] == unbroken[rank].metrics["toy/error"]
        assert resumed[rank].metrics["toy/error"] != bare[rank].metrics["toy/error"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_half_precision_weights_are_averaged_in_float32_and_masks_are_left_alone(device):
    model = nn.Linear(1, 1, bias=False).to(device, torch.bfloat16)
    model.register_buffer("mask", torch.tensor(-torch.inf, device=device))
    nn.init.ones_(model.weight)
    batch = (torch.ones(1, 1, dtype=torch.bfloat16), None)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    trainer = SimpleTrainer(model, [batch], optimizer, loss_fn=lambda output, _: output.sum())
    trainer.register_hooks([ema := EMA(0.999)])
    trainer.train(0, 1)
    assert ema.state_dict()["average"]["weight"].item() == pytest.approx(0.99975)
    with ema.around_evaluation():
        assert (model.weight.item(), model.mask.item()) == (1.0, -torch.inf)
    assert model.weight.item() == 0.75


@pytest.mark.parametrize("decay", [1, -0.1, "high", None, float("nan")])
def test_a_bad_decay_is_named(decay):
    with pytest.raises(InputError, match="EMA's decay is"):
        EMA(decay)
