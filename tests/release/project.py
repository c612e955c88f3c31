"""The model, data and hooks of the stored run folders, which name this module. Do not change them.

The weights come out the same on any processor and torch build. Every sum that reaches them adds
small integers, so its order does not matter, and every factor is a power of two, so a fused
multiply-add rounds as the separate operations do. All random numbers are integers.
"""

import math
import os
import random
import signal

import numpy as np
import torch
from torch import nn

from engine import HookBase, comm
from engine.data import DatasetCatalog, MetadataCatalog
from engine.evaluation import EVALUATOR_REGISTRY, DatasetEvaluator
from engine.hooks import HOOK_REGISTRY
from engine.modeling import META_ARCH_REGISTRY

WIDTH = 6


class Integers(torch.utils.data.Dataset):
    """Samples of `y = 2x + 1`, whose inputs are augmented with all three generators."""

    def __init__(self, size, augment):
        self.size, self.augment = size, augment

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        x = (index * torch.arange(1, WIDTH + 1)) % 7 - 3
        if self.augment:
            x += torch.randint(-1, 2, [WIDTH]) + np.random.randint(2) - random.getrandbits(1)
        return {"x": x.float(), "y": 2.0 * x + 1}


DatasetCatalog.register("integers_train", lambda: Integers(44, augment=True))
DatasetCatalog.register("integers_test", lambda: Integers(9, augment=False))
MetadataCatalog.get("integers_test").evaluator_type = "AbsoluteError"


@META_ARCH_REGISTRY.register()
class ScaleAndShift(nn.Module):
    """Has dropout, and a buffer that differs between the ranks and affects the gradients."""

    def __init__(self, cfg):
        super().__init__()
        self.scale = nn.Parameter(torch.arange(WIDTH) / 4)
        self.shift = nn.Parameter(torch.zeros(WIDTH))
        self.register_buffer("seen", torch.zeros(WIDTH))

    def forward(self, batch):
        output = self.scale * batch["x"] + self.shift
        if not self.training:
            return output
        self.seen += batch["x"].sum(0)
        kept = torch.randint(2, output.shape) * (1 + self.seen % 2)
        return {"loss_fit": (kept * (output - batch["y"]).abs()).sum() / 16}


@EVALUATOR_REGISTRY.register()
class AbsoluteError(DatasetEvaluator):
    def reset(self):
        self.errors = []

    def process(self, inputs, outputs):
        self.errors += (outputs - inputs["y"]).abs().flatten().tolist()

    def evaluate(self):
        errors = [error for part in comm.gather(self.errors) for error in part]
        return {"fit": {"error": math.fsum(errors)}} if errors else None


@HOOK_REGISTRY.register()
class RandomWalk(HookBase):
    """Keeps a NumPy array on each rank, and scales the gradients by the sum over the ranks."""

    def __init__(self):
        self.position = np.zeros(2, dtype=np.int64)

    def after_backward(self):
        self.position += np.random.randint(9, size=2) + random.getrandbits(2)
        total = sum(comm.all_gather(int(self.position.sum())))
        for parameter in self.trainer.model.parameters():
            parameter.grad *= 0.5 ** (total % 3)

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@HOOK_REGISTRY.register()
class Terminate(HookBase):
    """Sends SIGTERM to rank 0 in iteration `at`, unless the run was resumed."""

    def __init__(self, at):
        self.at = at

    def before_step(self):
        if self.trainer.iter == self.at and not self.trainer.resumed and comm.is_main_process():
            os.kill(os.getpid(), signal.SIGTERM)
