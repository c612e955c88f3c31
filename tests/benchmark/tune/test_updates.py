import copy

import numpy as np
import pytest
import torch
from torch import nn

from engine import SimpleTrainer
from engine.benchmark.tune.updates import CHECKED_STEPS, Sketch, UpdateRecorder, compare
from engine.solver import Precision

FLOAT32, BFLOAT16 = 2.0**-17, 2.0**-8


@pytest.mark.parametrize("seed", range(20))
def test_a_sketch_keeps_the_norm_of_a_difference(seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 60, random.integers(0, 4)).tolist()
    first = torch.tensor(random.normal(size=shape))
    change = torch.tensor(random.normal(size=shape) * (random.random(shape) < random.random()))
    change.view(-1)[-1] = 1
    found = np.linalg.norm(Sketch.of(first + change).values - Sketch.of(first).values)
    assert found == pytest.approx(change.norm().item(), rel=0.3)


def test_a_sketch_depends_on_the_values_alone():
    dense = torch.randn(4, 3, 5, 5).relu()
    for same in (dense.contiguous(memory_format=torch.channels_last), dense.to_sparse()):
        assert np.array_equal(Sketch.of(same).values, Sketch.of(dense).values)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3, batch_first=True)
        self.head, self.spare = nn.Linear(16, 3), nn.Parameter(torch.ones(2))
        self.register_buffer("seen", torch.zeros(()))
        self.fault = ""

    def forward(self, batch):
        self.seen += len(batch[1]) * (2 if self.fault == "buffer" else 1)
        loss = nn.functional.cross_entropy(self.head(self.attention(batch[0]).mean(1)), batch[1])
        loss = loss + 0.01 * (self.fault == "offset")
        return loss * {"scale": 1.002, "half": 0.5}.get(self.fault, 1) + (
            0.01 * self.spare.sum() if self.fault == "extra gradient" else 0
        )


def update_of(model, data, perturbation=0.0, parts=1, fault="", dtype=torch.float32):
    model = copy.deepcopy(model)
    model.fault = fault
    batches = [part for x, y in data for part in zip(x.chunk(parts), y.chunk(parts), strict=True)]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3 if fault == "rate" else 1e-3)
    trainer = SimpleTrainer(
        model, batches, optimizer, accumulate_steps=parts, precision=Precision(dtype)
    )
    trainer.register_hooks([recorder := UpdateRecorder(perturbation)])
    trainer.train(0, CHECKED_STEPS + 1)
    return recorder.update


@pytest.fixture(scope="module", params=range(3))
def beyond_rounding(request):
    """`beyond_rounding(rounding, **changes)`: the parts in which that update differs too much."""
    torch.manual_seed(request.param)
    model, data = Net(), [(torch.randn(8, 5, 16), torch.randint(3, [8])) for _ in range(4)]
    reference = update_of(model, data)
    perturbed = {each: update_of(model, data, each) for each in (FLOAT32, BFLOAT16)}

    def check(rounding, **changes):
        found = compare(update_of(model, data, **changes), reference, perturbed[rounding], rounding)
        return [each.part for each in found if each.found > each.allowed]

    return check


def test_accumulation_passes_despite_dropout(beyond_rounding):
    assert beyond_rounding(FLOAT32, parts=4) == []
    assert nn.functional.dropout(torch.ones(100), 0.5).min() == 0


def test_bfloat16_passes_only_at_its_own_rounding(beyond_rounding):
    assert beyond_rounding(BFLOAT16, dtype=torch.bfloat16) == []
    assert beyond_rounding(FLOAT32, dtype=torch.bfloat16)
    assert beyond_rounding(BFLOAT16, dtype=torch.bfloat16, fault="half")


@pytest.mark.parametrize(
    ("fault", "part"),
    [
        ("scale", "The gradient of backward pass 1"),  # Adam's step does not show it
        ("extra gradient", "The gradient of spare in backward pass 1"),
        ("offset", "The loss"),
        ("rate", "The change of the parameters"),
        ("buffer", "The change of the buffers"),
    ],
)
def test_a_fault_is_found_where_it_is(beyond_rounding, fault, part):
    assert part in beyond_rounding(FLOAT32, fault=fault)
