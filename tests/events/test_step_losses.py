"""What is minimized and what is logged, for the dicts that models return."""

import math

import pytest
import torch
from torch import nn

from engine import SimpleTrainer, hooks
from engine.parallel import Objective
from engine.utils.errors import NonFiniteError


class Returns(nn.Module):
    def __init__(self, losses):
        super().__init__()
        self.weight, self.losses = nn.Parameter(torch.ones(())), losses

    def forward(self, batch):
        return self.losses(self.weight)


def logged(trainer):
    trainer.train(0, 1)
    return {name: value for name, (value, _) in trainer.storage.latest().items()}


def trainer_of(losses, **options):
    model = Returns(losses)
    return SimpleTrainer(model, [0], torch.optim.SGD(model.parameters(), 0.25), **options)


@pytest.mark.parametrize("steps", [1, 2])
def test_only_total_loss_is_minimized_and_the_rest_is_logged(steps):
    others = {"count": torch.tensor(4), "share": 0.5, "undefined": torch.tensor(math.nan)}
    trainer = trainer_of(
        lambda w: {"term": 5 * w, "total_loss": 2 * w, **others}, accumulate_steps=steps
    )
    values = logged(trainer)
    assert trainer.model.weight.grad == 2
    assert [values[name] for name in ("total_loss", "term", "count", "share")] == [2, 5, 4, 0.5]


def test_the_term_that_made_the_total_nan_is_named():
    with pytest.raises(NonFiniteError, match="loss zoom became nan"):
        logged(trainer_of(lambda w: {"total_loss": w * math.nan, "zoom": w * math.nan}))


@pytest.mark.parametrize("name", ["time", "data_time", "lr", "iteration", "validation/total_loss"])
def test_a_loss_and_an_engine_metric_of_one_name_are_both_kept(name):
    trainer = trainer_of(lambda w: {name: 700 * w, "other": w})
    constant = torch.optim.lr_scheduler.ConstantLR(trainer.optimizer, 1.0)
    trainer.register_hooks([hooks.IterationTimer(0), hooks.LRScheduler(scheduler=constant)])
    values = logged(trainer)
    assert (values[f"loss/{name}"], values["total_loss"], values["lr"]) == (700, 701, 0.25)
    assert values.get(name) != 700


def test_the_total_of_several_objectives_counts_each_once():
    first, second = Returns(lambda w: {"a": w, "total_loss": 3 * w}), Returns(lambda w: 4 * w)
    objectives = [
        Objective(model, torch.optim.SGD(model.parameters(), 0.1), [model], name)
        for name, model in (("first", first), ("second", second))
    ]
    values = logged(SimpleTrainer(nn.ModuleList([first, second]), [0], objectives))
    assert (values["total_loss"], values["total_loss/first"], values["loss_second"]) == (7, 3, 4)


def test_a_steps_own_total_counts_once_under_a_prefix():
    class Own(SimpleTrainer):
        def run_step(self):
            self._write_metrics({"a": 1.0, "total_loss": 3.0}, 0.0, prefix="train/")

    model = Returns(None)
    assert logged(Own(model, [0], torch.optim.SGD(model.parameters(), 0.1)))["total_loss"] == 3
