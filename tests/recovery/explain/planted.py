"""A project whose samples carry faults. Its data is not shuffled, unless the config asks for it."""

import json
import math

import torch
from torch import nn

from engine import HookBase
from engine.data import TrainingSampler, build_train_loader
from engine.hooks import HOOK_REGISTRY
from engine.modeling import META_ARCH_REGISTRY
from engine.parallel import Objective

SAMPLES, BATCH = 240, 12
MARKS = {"forward": 1, "backward": 2}


def planting(**faults):
    """The overrides for this project, with `faults` such as `forward=[7]`."""
    return [
        *(
            "IMPORTS",
            "[tests.project, tests.recovery.explain.planted]",
            "MODEL.META_ARCHITECTURE",
            "Planted",
        ),
        *("HOOKS", "[]", "DATASETS.TEST", "[]", "DATALOADER.NUM_WORKERS", 0),
        *("SOLVER.IMS_PER_BATCH", BATCH, "SOLVER.MAX_ITER", 12, "SOLVER.CHECKPOINT_PERIOD", 4),
        *("MODEL.ARGS.faults", json.dumps(faults)),
    ]


def samples(faults):
    """Pairs of an input, whose last value is its mark, and a target."""
    inputs = torch.randn(SAMPLES, 7, generator=torch.Generator().manual_seed(0))
    inputs[:, -1] = 0
    targets = inputs[:, :2].sin()
    for kind, mark in MARKS.items():
        inputs[list(faults.get(kind, ())), -1] = mark
    inputs[list(faults.get("input", ())), 2] = math.nan
    inputs[list(faults.get("huge_input", ())), :6] *= 1e4
    targets[list(faults.get("label", ()))] = math.nan
    targets[list(faults.get("huge_label", ()))] = 300
    return torch.utils.data.TensorDataset(inputs, targets)


class Unreadable(torch.utils.data.Dataset):
    def __init__(self, dataset, indices):
        self.dataset, self.indices = dataset, indices

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        if index in self.indices:
            raise OSError("planted")
        return self.dataset[index]


class Trap(nn.Module):
    """Takes the mark off its input, and spoils the output or the gradient of the marked rows."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, values):
        values, marks = values[:, :-1] * self.gain, values[:, -1:]
        values = values + torch.where(marks == MARKS["forward"], math.nan, 0)
        # The root of zero is finite, and its derivative is not.
        return values + (values * 0 + (marks != MARKS["backward"])).sqrt()


class Marked(nn.Module):
    """A layer that passes the mark on."""

    def __init__(self, *layers):
        super().__init__()
        self.inner = nn.Sequential(*layers)

    def forward(self, values):
        return torch.cat([self.inner(values[:, :-1]), values[:, -1:]], 1)


def network():
    return nn.Sequential(
        Marked(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(0.2)),
        Marked(nn.Linear(8, 8), nn.Tanh()),
        Trap(8),
        nn.BatchNorm1d(8),
        nn.Linear(8, 2),
    )


@META_ARCH_REGISTRY.register()
class Planted(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        self.layers = network()

    def forward(self, batch):
        if isinstance(batch[0], dict):
            batch = [torch.stack([each[key] for each in batch]) for key in "xy"]
        return self.pipeline_loss(self.layers(batch[0]), batch[1])

    def tensor_parallel_plan(self):
        return {"layers.1.inner.0": "colwise_gather_output", "layers.4": "rowwise_split_input"}

    def pipeline_layers(self):
        return list(self.layers)

    def pipeline_loss(self, output, target):
        return {"loss": (output.float() - target).square().mean()}

    @classmethod
    def build_train_loader(cls, cfg):
        args = cfg.MODEL.ARGS
        dataset, options = samples(args.faults), {}
        if folder := args.get("files"):
            named = enumerate(dataset)
            dataset = [{"x": x, "y": y, "file_name": f"{folder}/{i}.png"} for i, (x, y) in named]
            options = {"collate_fn": list}
        if unreadable := args.faults.get("unreadable"):
            dataset = Unreadable(dataset, unreadable)
        sampler = TrainingSampler(SAMPLES, args.get("shuffle", False), cfg.SEED)
        return build_train_loader(cfg, dataset=dataset, sampler=sampler, **options)


@META_ARCH_REGISTRY.register()
class TwoNetworks(Planted):
    """Only the second objective's network has a trap."""

    def __init__(self, cfg):
        super().__init__(cfg)
        self.plain = nn.Linear(7, 2)

    def objectives(self, build_optimizer):
        def plain_loss(batch):
            return self.pipeline_loss(self.plain(batch[0]), batch[1])

        return [
            Objective(plain_loss, build_optimizer(self.plain), [self.plain], "plain"),
            Objective(self.forward, build_optimizer(self.layers), [self.layers], "trapped"),
        ]


@HOOK_REGISTRY.register()
class SpoilWeights(HookBase):
    def __init__(self, at):
        self.at = at

    def after_backward(self):
        if self.trainer.iter == self.at:
            self.trainer.model.layers[3].bias.grad[0] = math.inf


@HOOK_REGISTRY.register()
class WriteFile(HookBase):
    """Writes to the run folder in its own way."""

    def __init__(self, output_dir):
        self.path = f"{output_dir}/steps.txt"

    def after_step(self):
        with open(self.path, "a") as file:
            print(self.trainer.iter, file=file)
