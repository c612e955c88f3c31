"""One step on CUDA: it never waits, it is timed by its work, and its gradients are right."""

import copy
import dataclasses
import random
import time
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_packed_sequence

from engine import DefaultTrainer, SimpleTrainer, default_setup, hooks, load_config
from engine.config import get_cfg
from engine.data import build_train_loader
from engine.evaluation import DatasetEvaluator, inference_on_dataset
from engine.modeling.build import compile_model
from engine.parallel import Objective
from engine.parallel.recomputing import recompute_activations
from tests.runs import CUDA, PROJECT, two_gpus

pytestmark = pytest.mark.cuda


def train_without_waits(args):
    """Any wait for the device raises, from the start of iteration 4 to the start of 9."""
    cfg = load_config(args)
    default_setup(cfg, args)
    trainer = DefaultTrainer(cfg)

    def forbid_waits(trainer):
        torch.cuda.set_sync_debug_mode("error" if 4 <= trainer.iter < 9 else "default")

    first = hooks.CallbackHook(before_step=forbid_waits)
    first.priority = 0
    trainer.register_hooks([first])
    trainer.train()


def ordinary_steps(config, *words):
    words += ("SOLVER.MAX_ITER", 10, "DATASETS.TEST", "[]", "HOOKS", "[{NAME: EMA}]")
    return ("--config-file", config, *CUDA, "SOLVER.CLIP_GRADIENTS.ENABLED", True, *words)


SMALL_GPT = ("examples/gpt.yaml", "MODEL.ARGS.WIDTH", 16, "MODEL.ARGS.CONTEXT", 8)
MODELS = {
    "classifier": ("quickstart/digits.yaml",),
    "gpt": SMALL_GPT,
    "gan": ("examples/gan_digits.yaml",),
}
RECOVERY = ("RECOVERY.NON_FINITE", "skip", "RECOVERY.SPIKE_SIGMAS", 10, "RECOVERY.ROLLBACKS", 1)
RECOVERY += ("RECOVERY.OUT_OF_MEMORY", "split", "RECOVERY.BAD_SAMPLES", 1)
SETTINGS = {
    "float32": (),
    "float16": ("SOLVER.AMP.ENABLED", True, "SOLVER.ACCUMULATE_STEPS", 2),
    "recovery": (*RECOVERY, "SOLVER.AMP.ENABLED", True),
}


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("model", MODELS)
def test_an_ordinary_step_never_waits_for_the_gpu(run, model, settings):
    run.train(*ordinary_steps(*MODELS[model], *SETTINGS[settings]), main=train_without_waits)
    assert run.metrics()[-1]["time"] > 0


@two_gpus
@pytest.mark.parametrize("model", MODELS)
def test_an_ordinary_step_never_waits_under_nccl(run, model):
    run.train(*ordinary_steps(*MODELS[model]), ranks=2, main=train_without_waits)
    assert run.checkpoint()["iteration"] == 9


@two_gpus
@pytest.mark.parametrize("strategy", ["ddp", "zero"])  # gloo, in the simulation, waits for fsdp
def test_recovery_adds_no_wait_under_nccl(run, strategy):
    words = (*RECOVERY, "PARALLEL.STRATEGY", strategy, "SOLVER.OPTIMIZER", "AdamW")
    words = ordinary_steps(*PROJECT[1:], *words, "LOG_PERIOD", 10)
    run.train(*words, ranks=2, main=train_without_waits)
    assert any("running_mean" in name for name in run.checkpoint()["model"])


def test_a_hook_that_reads_a_loss_does_count_as_a_wait(run):
    words = ordinary_steps(*MODELS["classifier"])
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        run.train(*words, "HOOKS", "[{NAME: GradNorm, period: 6}]", main=train_without_waits)


class SlowKernel(nn.Linear):
    def forward(self, batch):
        torch.cuda._sleep(100_000_000)  # cycles, on the GPU
        return super().forward(batch[0]).sum()


def test_time_and_the_eta_are_those_of_the_kernels_not_of_their_launches(tmp_path):
    from engine.events import CommonMetricPrinter

    model, batch = SlowKernel(2, 2).cuda(), [torch.ones(1, 2, device="cuda")]
    seconds = []
    for _ in range(3):
        began = time.perf_counter()
        model(batch).item()
        seconds.append(time.perf_counter() - began)
    trainer = SimpleTrainer(model, [batch], torch.optim.SGD(model.parameters(), lr=0.1))
    writer = hooks.PeriodicWriter([CommonMetricPrinter(max_iter=110)], period=10)
    trainer.register_hooks([hooks.IterationTimer(), writer])
    trainer.train(0, 10)

    times = trainer.storage.history("time").values()
    assert [iteration for _, iteration in times] == list(range(2, 10))
    # Only lower bounds: other work on the machine can make a step longer, but not a kernel shorter.
    assert min(value for value, _ in times) > min(seconds) / 4
    assert trainer.storage.history("eta_seconds").latest() > 100 * min(seconds) / 4


# Activation checkpointing


@dataclasses.dataclass
class Features:
    values: torch.Tensor


class Opaque:
    def __init__(self, values):
        self.values = values


class NoisyBlock(nn.Module):
    def __init__(self, has_weights, noise):
        super().__init__()
        self.noise = NOISES[noise]
        self.linear = nn.Linear(16, 16) if has_weights else nn.Identity()
        self.generator = torch.Generator("cuda").manual_seed(1)

    def forward(self, inputs):
        values = self.linear(inputs if isinstance(inputs, torch.Tensor) else inputs.values)
        return self.noise(self, values).square()


NOISES = {
    "dropout": lambda _, values: nn.functional.dropout(values, 0.5),
    "random": lambda _, values: values * random.random(),
    "numpy": lambda _, values: values * np.random.rand(),
    "own generator": lambda block, values: (
        values * torch.rand(16, generator=block.generator, device="cuda")
    ),
}
CALLS = {
    "by position": lambda block, values: block(values),
    "by keyword": lambda block, values: block(inputs=values),
    "in a data class": lambda block, values: block(Features(values)),
    "in any object": lambda block, values: block(inputs=Opaque(values)),
}


@pytest.mark.parametrize("has_weights", [True, False])
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("call", CALLS)
def test_recomputation_draws_the_same_random_numbers(call, noise, has_weights):
    def gradient_and_next_draws(recompute):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        blocks = nn.ModuleList([NoisyBlock(has_weights, noise) for _ in range(2)]).cuda()
        if recompute:
            recompute_activations(blocks, ["NoisyBlock"])
        inputs = torch.randn(8, 16).cuda().requires_grad_()
        CALLS[call](blocks[1], CALLS[call](blocks[0], inputs)).sum().backward()
        return inputs.grad, CALLS[call](blocks[0], inputs.detach())

    torch.testing.assert_close(gradient_and_next_draws(True), gradient_and_next_draws(False))


# Batches that keep a part on the CPU


class Padded(NamedTuple):
    values: torch.Tensor
    lengths: torch.Tensor

    def to(self, device, non_blocking=False):
        return Padded(self.values.to(device, non_blocking=non_blocking), self.lengths)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 3)

    def forward(self, batch):
        packed = batch["text"]
        if isinstance(packed, Padded):
            assert packed.lengths.is_cpu
            packed = pack_padded_sequence(*packed, enforce_sorted=False)
        return self.gru(packed)[1].square().mean()


def packed(samples):
    return {"text": pack_sequence(samples, enforce_sorted=False)}


def padded(samples):
    return {"text": Padded(*pad_packed_sequence(packed(samples)["text"]))}


@pytest.mark.parametrize("collate", [packed, padded])
@pytest.mark.parametrize("loader_kind", ["ours", "torch's"])
def test_sequences_reach_the_gpu_with_their_lengths_on_the_cpu(collate, loader_kind):
    texts = [torch.full((length, 2), length / 4) for length in (3, 1, 4, 2)]

    def trained_on(device):
        torch.manual_seed(0)
        cfg = get_cfg()
        cfg.merge_from_list(["MODEL.DEVICE", device, "SEED", 0, "SOLVER.IMS_PER_BATCH", 2])
        cfg.DATALOADER.NUM_WORKERS = 0
        if loader_kind == "ours":
            loader = build_train_loader(cfg, dataset=texts, collate_fn=collate)
        else:
            loader = torch.utils.data.DataLoader(texts, 2, collate_fn=collate)
        model = Recurrent().to(device)
        SimpleTrainer(model, loader, torch.optim.SGD(model.parameters(), lr=0.5)).train(0, 3)
        return model.cpu().state_dict()

    torch.testing.assert_close(trained_on("cuda"), trained_on("cpu"), rtol=0, atol=1e-4)


# CUDA graphs


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, batch):
        output = self.layers(batch[0])
        return {"loss": output.square().mean()} if self.training else output


def graphed_by_the_config(model):
    cfg = get_cfg()
    cfg.merge_from_list(["MODEL.COMPILE.ENABLED", True, "MODEL.COMPILE.MODE", "reduce-overhead"])
    compile_model(cfg, model)


def graphed_by_its_user(model):
    model.forward = torch.compile(Small.forward, mode="reduce-overhead").__get__(model)


@pytest.fixture
def twins():
    torch.compiler.reset()
    torch.manual_seed(0)
    model = Small().cuda()
    return model, copy.deepcopy(model), [[batch] for batch in torch.randn(6, 5, 4)]


class OwnStep(SimpleTrainer):
    def run_step(self):
        self.optimizer.zero_grad()
        losses = self.model(next(self._data_loader_iter))
        losses["loss"].backward()
        self.optimizer.step()
        self._write_metrics(losses, 0.0)


def two_objectives(model, batches, optimizer):
    def objective(name):
        return Objective(lambda batch: {name: model(batch)["loss"]}, optimizer, [model], name)

    return SimpleTrainer(model, batches, [objective("loss"), objective("other")])


TRAINERS = {
    "plain": SimpleTrainer,
    "accumulating": lambda *parts: SimpleTrainer(*parts, accumulate_steps=3),
    "own step": OwnStep,
    "two objectives": two_objectives,
}


@pytest.mark.parametrize("graphed", [graphed_by_the_config, graphed_by_its_user])
@pytest.mark.parametrize("kind", TRAINERS)
def test_cuda_graphs_give_the_same_losses_and_weights(twins, graphed, kind):
    *models, batches = twins
    graphed(models[0])
    outcomes = []
    for model in models:
        trainer = TRAINERS[kind](model, batches, torch.optim.SGD(model.parameters(), lr=0.1))
        trainer.train(0, 6)
        outcomes.append((trainer.storage.history("loss").values(), model.state_dict()))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)


class KeepsOutputs(DatasetEvaluator):
    def reset(self):
        self.outputs = []

    def process(self, inputs, outputs):
        self.outputs.append(outputs)

    def evaluate(self):
        return {"outputs": torch.cat(self.outputs)}


def test_an_evaluator_may_keep_the_outputs_of_a_cuda_graph(twins):
    *models, batches = twins
    graphed_by_the_config(models[0])
    results = [inference_on_dataset(model, batches, KeepsOutputs()) for model in models]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
