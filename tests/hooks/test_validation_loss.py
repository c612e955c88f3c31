import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from engine import SimpleTrainer, create_ddp_model
from engine.events import get_event_storage
from engine.hooks import ValidationLoss
from engine.parallel import Objective
from engine.testing import run_hook
from engine.utils import InputError


class DropoutNet(nn.Module):
    """Has a loss only in training mode, in which it does all that a model can to itself."""

    def __init__(self, noise):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5))
        self.head = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("center", torch.zeros(4))
        self.scale, self.noise = 1.0, noise

    def forward(self, batch):
        assert self.training
        features = functional.dropout(self.body(batch[0]), 0.5, self.training)[:, None]
        features = functional.scaled_dot_product_attention(*[features] * 3, dropout_p=0.5)[:, 0]
        output = self.head(features) - self.center + self.noise * torch.randn_like(features)
        losses = {"square": output.square().mean() * self.scale, "mean": output.mean()}
        self.seen += 1
        self.center = output.detach().mean(0) / 10
        self.scale *= 0.9
        get_event_storage().put_scalar("inside", self.seen)
        return losses


def data(size):
    return TensorDataset(torch.randn(size, 3, generator=torch.Generator().manual_seed(size)))


def trained(hooks, iterations, noise):
    torch.manual_seed(0)
    model = DropoutNet(noise)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = DataLoader(data(20), 4, shuffle=True)
    trainer = SimpleTrainer(create_ddp_model(model), loader, optimizer)
    trainer.register_hooks(hooks)
    trainer.train(0, iterations)
    return model, {name: history.values() for name, history in trainer.storage.histories().items()}


def test_the_result_is_the_mean_over_the_samples_with_batch_norm_and_dropout_frozen():
    model, metrics = trained([ValidationLoss(data(19), 100)], 3, noise=0)
    head = copy.deepcopy(model.head)  # each pass would refine its spectral norm
    output = head(model.body.eval()(data(19).tensors[0])) - model.center
    expected = {"square": output.square().mean() * model.scale, "mean": output.mean()}
    expected["total_loss"] = sum(expected.values())
    for name, value in expected.items():
        assert metrics[f"validation/{name}"] == [(pytest.approx(value.item(), abs=1e-6), 3)]


def test_training_is_the_same_with_it_on_and_off():
    model, metrics = trained([ValidationLoss(data(19), 2)], 7, noise=1)
    state = torch.get_rng_state()
    bare_model, bare_metrics = trained([], 7, noise=1)
    torch.testing.assert_close(model.state_dict(), bare_model.state_dict(), rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    assert all(module.training for module in model.modules())
    assert metrics["inside"] == bare_metrics["inside"]
    assert [at for _, at in metrics["validation/total_loss"]] == [1, 3, 5, 7]


@pytest.mark.parametrize("size", [5, 29])
def test_a_random_loss_is_the_same_on_any_number_of_ranks(run_ranks, size):
    def measure():
        return trained([ValidationLoss(data(size), 1)], 0, noise=1)[1]["validation/total_loss"]

    assert run_ranks(measure, 3) == run_ranks(measure, 1) * 3


def test_a_plain_model_is_scored_with_the_loss_fn_in_epochs_and_under_a_prefix():
    inputs = data(11).tensors[0]
    hook = ValidationLoss(TensorDataset(inputs, inputs[:, :1]), "2 epochs", prefix="held_out")
    run, _ = run_hook(hook, ranks=2, iterations=12)
    network = nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Identity(), nn.Linear(8, 1)
    ).eval()
    network.load_state_dict(run.weights)
    expected = functional.mse_loss(network(inputs), inputs[:, :1]).item()
    assert run.metrics["held_out/total_loss"].keys() == {9, 12}
    assert math.isclose(run.metrics["held_out/total_loss"][12], expected, rel_tol=1e-5)


def test_what_cannot_work_is_refused():
    for dataset in (DataLoader(data(4)), ["a_name"], []):
        with pytest.raises(InputError, match="ValidationLoss"):
            ValidationLoss(dataset, 1)

    model = nn.Linear(3, 1)
    objective = Objective(lambda b: model(b[0]).sum(), torch.optim.SGD(model.parameters()), [model])
    trainer = SimpleTrainer(model, DataLoader(data(4)), [objective])
    trainer.register_hooks([ValidationLoss(data(4), 1)])
    with pytest.raises(InputError, match="trains by objectives"):
        trainer.train(0, 1)
