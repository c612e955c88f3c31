"""Blocks, recomputed activations, half weights, meta and balancing: all within one process."""

import copy
import itertools
import pickle
import random

import pytest
import torch
from torch import nn

from engine.parallel import build_strategy
from engine.parallel.blocks import find_blocks
from engine.parallel.pipeline.balance import balance, trace
from engine.parallel.recomputing import recompute_activations
from tests.parallel.training import Layers, config, random_batches, refusal, under


def prepared(model, settings=()):
    return build_strategy(config({"MODEL.DEVICE": "cpu", **dict(settings)})).prepare(model)


def blocks():
    def block():
        return nn.Sequential(nn.Linear(5, 50), nn.BatchNorm1d(50), nn.Dropout(), nn.Linear(50, 5))

    return Layers(block(), block(), block())


def flat():
    return Layers(*(m for _ in range(16) for m in (nn.Linear(5, 5), nn.GELU(), nn.ReLU(True))))


def test_blocks_are_the_repeated_layers_or_those_named():
    model = blocks()
    assert find_blocks(model) == find_blocks(model, ["layers.*"]) == list(model.layers)
    assert find_blocks(model, ["BatchNorm*", "layers.0.1"]) == [each[1] for each in model.layers]
    assert "Did you mean Dropout?" in refusal(find_blocks, model, ["Dropuot"])


@pytest.mark.parametrize("make", [blocks, flat])
def test_recomputing_keeps_less_and_changes_no_bit(make):
    def step(model):
        kept = {}

        def keep(tensor):
            if len(tensor.shape) == 2 and len(tensor) == 12:
                kept[tensor.data_ptr()] = tensor.nbytes
            return tensor

        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = model(random_batches(5)[0])
        loss.backward()
        return sum(kept.values()), ([p.grad for p in model.parameters()], model.state_dict())

    plain = make()
    recomputing = prepared(copy.deepcopy(plain), {"MODEL.ACTIVATION_CHECKPOINTING": True})
    (much, wanted), (little, found) = step(plain), step(recomputing)
    assert little < much / 2
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_weights_take_float32_batches(dtype):
    model = Layers(nn.LayerNorm(5), nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    half, batch = prepared(copy.deepcopy(model), {"MODEL.DTYPE": dtype}), random_batches(5)[0]
    loss = half(batch)
    loss.backward()
    assert loss.item() == pytest.approx(model(batch).item(), rel=0.03)
    assert {p.grad.dtype for p in half.parameters()} == {getattr(torch, dtype)}


def test_half_weights_refuse_loss_scaling():
    settings = {"MODEL.DTYPE": "float16", "SOLVER.AMP.ENABLED": True, "SOLVER.AMP.DTYPE": "float16"}
    assert "needs float32 weights" in refusal(prepared, blocks(), settings)


class NoisyBlock(nn.Module):
    def __init__(self, breaks_the_graph):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
        self.generator = torch.Generator().manual_seed(0) if breaks_the_graph else None

    def forward(self, values):
        noise = torch.rand(4, generator=self.generator) if self.generator else 2
        return (self.layers(values) * noise).square()


@pytest.mark.parametrize("breaks_the_graph", [False, True])
def test_recomputing_in_a_compiled_model_changes_nothing(breaks_the_graph):
    def outcome(recompute):
        torch.manual_seed(0)
        blocks = nn.ModuleList([NoisyBlock(breaks_the_graph) for _ in range(2)])

        def loss(inputs):
            return blocks[1](values=blocks[0](values=inputs)).sum()

        if recompute:
            torch.compiler.reset()
            recompute_activations(blocks, ["NoisyBlock"])
            loss = torch.compile(loss, backend="aot_eager", fullgraph=not breaks_the_graph)
        loss(torch.randn(8, 4)).backward()
        return [parameter.grad for parameter in blocks.parameters()], blocks.state_dict()

    torch.testing.assert_close(outcome(recompute=True), outcome(recompute=False))


def test_a_changed_model_still_pickles():
    settings = {"MODEL.SYNC_BN": True, "MODEL.ACTIVATION_CHECKPOINTING": True}
    model = prepared(blocks(), settings)
    twin = pickle.loads(pickle.dumps(model))
    assert [type(each) for each in twin.modules()] == [type(each) for each in model.modules()]
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_s_layers_start_on_meta_as_they_do_elsewhere(dtype):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.Embedding(9, 8),
            nn.TransformerEncoderLayer(8, 2, 16),
            nn.BatchNorm1d(8),
            nn.GRU(8, 4),
        )

    wanted = make().to(getattr(torch, dtype)).state_dict()
    with torch.device("meta"):
        model = make()
    found = prepared(model, {"MODEL.DTYPE": dtype}).state_dict()
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def test_a_tensor_that_nothing_initialises_is_refused():
    with torch.device("meta"):
        model = blocks()
        model.layers.register_buffer("mask", torch.ones(3))
    assert "layers.mask was built on meta" in refusal(prepared, model)


@pytest.mark.parametrize("strategy", ["dp", "zero", "fsdp", "pipeline"])
def test_one_cpu_rank_keeps_the_model_as_it_is(strategy):
    model = blocks()
    assert prepared(model, under(strategy)) is model
    assert model(random_batches(5)[0]).isfinite()


def test_tracing_counts_what_each_layer_keeps():
    traced = trace([nn.Linear(5, 7), nn.Tanh(), nn.Flatten()], torch.empty(1, 5), samples=10)
    assert traced.saved_bytes == [10 * 5 * 4, 10 * 7 * 4, 0]
    assert [each.shape[1] for each in traced.activations] == [5, 7, 7, 7]


@pytest.mark.parametrize("seed", range(10))
def test_no_split_has_a_smaller_fullest_stage(seed):
    draw = random.Random(seed)
    weights, activations = ([draw.randrange(50) for _ in range(8)] for _ in range(2))
    held = list(range(draw.randint(1, 4), 0, -1))

    def fullest(bounds):
        spans = zip(itertools.pairwise(bounds), held, strict=True)
        return max(sum(weights[a:b]) + n * sum(activations[a:b]) for (a, b), n in spans)

    sizes = balance(weights, activations, held)
    cuts = itertools.combinations(range(1, 8), len(held) - 1)
    assert min(sizes) > 0 and sum(sizes) == 8
    assert fullest([0, *itertools.accumulate(sizes)]) == min(fullest([0, *c, 8]) for c in cuts)
