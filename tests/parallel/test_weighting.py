"""Padded batches on several ranks, with accumulation, against the whole batch in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from engine import SimpleTrainer, comm, hooks
from engine.parallel import build_strategy, full_state_dict
from engine.parallel.dp import join_outputs
from engine.parallel.splitting import split_batch
from engine.solver.build import complete_optimizer
from engine.utils import InputError
from tests.parallel.training import Checks, config, under

RANKS, STEPS = 3, 2
checks = Checks(RANKS)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Embedding(9, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 9))

    def forward(self, batch):
        return self.pipeline_loss(self.layers(batch[0]), batch[1])

    def pipeline_layers(self):
        return list(self.layers)

    def pipeline_loss(self, output, target):
        loss = F.cross_entropy(output.flatten(0, 1), target.flatten())
        return {"total_loss": loss, "doubled": 2 * loss}

    def loss_weight(self, batch):
        return (batch[1] != -100).sum()


def padded(seed=0, rows=12):
    """The first two rows, which make a micro-batch, have no label at all."""
    generator = torch.Generator().manual_seed(seed)
    tokens, labels = torch.randint(9, (2, rows, 20), generator=generator)
    lengths = torch.randint(1, 21, (rows, 1), generator=generator)
    lengths[:2] = 0
    return [tokens, labels.masked_fill(torch.arange(20) >= lengths, -100)]


def pieces(batch, count):
    return [list(piece) for piece in zip(*(field.chunk(count) for field in batch), strict=True)]


def whole_batch_step(batch):
    model = Tagger()
    loss = model(batch)["total_loss"]
    loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    return model, loss.item()


@checks.each("ddp", "zero", "fsdp", "pipeline")
def the_update_and_the_logged_losses_are_the_whole_batchs(folder, strategy):
    cfg = config(under(strategy) | {"MODEL.DEVICE": "cpu", "PARALLEL.PIPELINE.CHUNKS": 3})
    model = build_strategy(cfg).prepare(Tagger())
    optimizer = complete_optimizer(cfg, model, torch.optim.SGD(model.parameters(), 1.0))
    own = pieces(padded(), RANKS * STEPS)[comm.get_rank() :: RANKS]
    trainer = SimpleTrainer(model, own, optimizer, accumulate_steps=STEPS)
    held_out = padded(seed=1, rows=11)
    trainer.register_hooks([hooks.ValidationLoss(list(zip(*held_out, strict=True)), 0, 2)])
    trainer.train(0, 1)

    wanted, loss = whole_batch_step(padded())
    found = comm.broadcast(full_state_dict(model))
    torch.testing.assert_close(found, wanted.state_dict(), atol=1e-6, rtol=0)
    latest = {name: value for name, (value, _) in trainer.storage.latest().items()}
    assert latest["total_loss"] == pytest.approx(loss)
    assert latest["doubled"] == pytest.approx(2 * loss)
    assert latest["validation/total_loss"] == pytest.approx(wanted(held_out)["total_loss"].item())


@checks
def a_bare_model_is_wrapped(folder):
    model = Tagger()
    own = [pieces(padded(), RANKS)[comm.get_rank()]]
    SimpleTrainer(model, own, torch.optim.SGD(model.parameters(), 1.0)).train(0, 1)
    torch.testing.assert_close(model.state_dict(), whole_batch_step(padded())[0].state_dict())


@checks
def lbfgs_searches_on_the_weighted_loss(folder):
    def optimizer_of(model):
        return torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")

    model, wanted = Tagger().double(), Tagger().double()
    SimpleTrainer(model, [pieces(padded(), RANKS)[comm.get_rank()]], optimizer_of(model)).train(
        0, 1
    )

    def closure():
        wanted.zero_grad()
        (loss := wanted(padded())["total_loss"]).backward()
        return loss

    optimizer_of(wanted).step(closure)
    torch.testing.assert_close(model.state_dict(), wanted.state_dict())


test_on_three_ranks = checks.as_test()


def one_step(model, batches, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    trainer = SimpleTrainer(model, batches, optimizer, accumulate_steps=len(batches), **options)
    trainer.train(0, 1)
    return trainer


@pytest.mark.parametrize("seed", range(5))
def test_any_cut_of_a_batch_makes_the_same_update(seed):
    batch, model = padded(seed), Tagger()
    cuts = (
        torch.randperm(11, generator=torch.Generator().manual_seed(seed))[:3].add(1).sort().values
    )
    parts = list(zip(*(field.tensor_split(cuts) for field in batch), strict=True))
    model.loss_weight = 0.5  # a coefficient of the model's own, which the argument replaces
    one_step(model, parts, loss_weight=lambda batch: int((batch[1] >= 0).sum()))
    torch.testing.assert_close(model.state_dict(), whole_batch_step(batch)[0].state_dict())


def test_a_coefficient_named_loss_weight_is_no_weight():
    model, plain = Tagger(), Tagger()
    model.loss_weight, plain.loss_weight = 0.5, None
    for each in (model, plain):
        one_step(each, pieces(padded(), 2))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_a_step_without_labels_changes_nothing():
    model = Tagger()
    before = copy.deepcopy(model.state_dict())
    one_step(model, pieces(padded(), 6)[:1])
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize("weight", [-1, float("nan"), torch.ones(3), None, "many"])
def test_a_weight_that_is_no_count_is_refused(weight):
    with pytest.raises(InputError, match="loss_weight"):
        one_step(Tagger(), [padded()], loss_weight=lambda batch: weight)


def test_the_devices_of_dp_are_weighted():
    model, shares = Tagger(), split_batch(padded(), 6)
    weights = list(map(model.loss_weight, shares))
    joined = join_outputs(list(map(model, shares)), [2] * 6, weights=weights)
    torch.testing.assert_close(joined, model(padded()))


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [lambda count: count, lambda count: 7])
def test_weighting_does_not_wait_for_the_device(kind):
    model = Tagger().cuda()
    batches = [[field.cuda() for field in piece] for piece in pieces(padded(), 2)]
    watch = hooks.CallbackHook(
        before_step=lambda t: torch.cuda.set_sync_debug_mode("error"),
        after_backward=lambda t: torch.cuda.set_sync_debug_mode("default"),
    )
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    trainer = SimpleTrainer(
        model, batches, optimizer, accumulate_steps=2, loss_weight=lambda b: kind((b[1] >= 0).sum())
    )
    trainer.register_hooks([watch])
    trainer.train(0, 2)
    assert trainer.storage.history("total_loss").latest() > 0
