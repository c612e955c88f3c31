"""The speed switches do what they say, and leave the results as they are."""

import pytest
import torch
from torch import nn
from torch._dynamo.backends.registry import register_backend

from engine import DefaultTrainer, SimpleTrainer
from engine.config import get_cfg
from engine.defaults.environment import apply_torch_switches
from engine.modeling import build_model


def config(*overrides, name="tiny_mlp", device="cpu"):
    cfg = get_cfg()
    cfg.merge_from_file(f"benchmark/{name}.yaml")
    cfg.merge_from_list(["MODEL.DEVICE", device, "OUTPUT_DIR", "", *overrides])
    return cfg


class BareSequential(DefaultTrainer):
    """All of its `forward` is torch's own code, which the compiler is apt to skip."""

    @classmethod
    def build_model(cls, cfg):
        return super().build_model(cfg).layers


def train(builder, cfg):
    torch.manual_seed(0)
    model = builder.prepare_model(cfg)
    loss_fn = nn.CrossEntropyLoss() if builder is BareSequential else None
    optimizer = builder.build_optimizer(cfg, model)
    SimpleTrainer(model, builder.build_train_loader(cfg), optimizer, loss_fn=loss_fn).train(0, 4)
    return [parameter.detach() for parameter in model.parameters()]


def compiled_and_eager():
    found = {}
    for builder in (DefaultTrainer, BareSequential):
        torch.compiler.reset()
        graphs, runs = [], []

        def counting(graph, _inputs, graphs=graphs, runs=runs):
            graphs.append(graph)
            return lambda *inputs: runs.append(1) or graph(*inputs)

        backend = f"counting_{builder.__name__}"
        register_backend(counting, backend)
        weights = train(
            builder, config("MODEL.COMPILE.ENABLED=True", "MODEL.COMPILE.BACKEND", backend)
        )
        linears = sum(
            "linear" in str(node.target) for graph in graphs for node in graph.graph.nodes
        )
        same = all(map(torch.equal, weights, train(builder, config())))
        found[builder.__name__] = {"linears": linears, "runs": len(runs), "same": same}
    return found


@pytest.mark.parametrize("ranks", [1, 2])
def test_both_layers_are_compiled_once_and_every_step_runs_the_graph(run_ranks, ranks):
    expected = {"linears": 2, "runs": 4, "same": True}
    for found in run_ranks(compiled_and_eager, ranks):
        assert found == {"DefaultTrainer": expected, "BareSequential": expected}


def test_channels_last_reaches_the_activations():
    model = build_model(config("MODEL.CHANNELS_LAST", True, name="resnet18"))
    features = model.layers[:5](torch.randn(2, 3, 32, 32))
    assert features.is_contiguous(memory_format=torch.channels_last)
    assert not features.is_contiguous()


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "exact"), [("high", False), ("highest", True)])
def test_tf32_drops_the_low_bits_of_a_product(precision, exact):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU with TF32")
    apply_torch_switches(config("FLOAT32_PRECISION", precision))
    values = torch.full((256, 256), 1 + 2**-20, device="cuda")
    assert torch.equal(values @ torch.eye(256, device="cuda"), values) == exact


@pytest.mark.gpu
def test_cuda_graphs_train_to_the_same_weights():
    graphed = ["MODEL.COMPILE.ENABLED", True, "MODEL.COMPILE.MODE", "reduce-overhead"]
    weights = train(DefaultTrainer, config(*graphed, device="cuda"))
    torch.testing.assert_close(weights, train(DefaultTrainer, config(device="cuda")))
