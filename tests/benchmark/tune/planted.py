"""A small network that goes wrong, or gets faster, under the config keys that `MODEL.ARGS` names.

`MODEL.ARGS.UNDER` is a list of `[key, effect]`. An effect applies if the key is not at its default.
"""

import ctypes
import os
import signal
import time
from functools import reduce

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from engine import HookBase
from engine.config import get_cfg
from engine.data import DatasetCatalog, build_train_loader
from engine.evaluation import DatasetEvaluator
from engine.hooks import HOOK_REGISTRY
from engine.modeling import META_ARCH_REGISTRY


def value_of(cfg, key):
    return reduce(getattr, key.split("."), cfg)


def pictures():
    return TensorDataset(torch.randn(64, 3, 16, 16), torch.randint(4, [64]))


DatasetCatalog.register("planted_pictures", pictures)


@META_ARCH_REGISTRY.register()
class PlantedNet(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        args, defaults = cfg.MODEL.ARGS, get_cfg()
        rows = [
            (e, value_of(cfg, key) != value_of(defaults, key)) for key, e in args.get("UNDER", [])
        ]
        self.effects = [effect for effect, applies in rows if applies]
        self.delay = 0.02 * sum(effect == "faster" and not applies for effect, applies in rows)
        if "refusal" in self.effects:
            raise ValueError("planted refusal")
        norm = nn.BatchNorm2d if args.get("BATCH_NORM") else lambda width: nn.GroupNorm(2, width)
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(
                    nn.Conv2d(inputs, 8, 3, padding=1),
                    norm(8),
                    nn.GELU(),
                    nn.Dropout(args.get("DROPOUT", 0.0)),
                )
                for inputs in (3, 8, 8)
            )
        )
        self.head, self.calls = nn.Linear(8, 4), 0

    def forward(self, batch):
        time.sleep(self.delay)
        self.calls += 1
        if "late exit" in self.effects and self.calls > 22:  # after its own rounds
            os._exit(7)
        if "segfault" in self.effects:
            ctypes.string_at(0)
        if "killed" in self.effects:
            os.kill(os.getpid(), signal.SIGKILL)
        if "hang" in self.effects:
            time.sleep(3600)
        if "out of memory" in self.effects:
            raise torch.OutOfMemoryError("planted shortage")
        if "fails in evaluation" in self.effects and not self.training:
            raise RuntimeError("planted in evaluation")
        bias = self.head.bias
        if "wrong gradient" in self.effects:  # the same loss, and 1% more of one small gradient
            bias = bias + 0.01 * (bias - bias.detach())
        scores = nn.functional.linear(self.blocks(batch[0]).mean((2, 3)), self.head.weight, bias)
        return nn.functional.cross_entropy(scores, batch[1]) if self.training else scores

    @classmethod
    def build_train_loader(cls, cfg):
        size = cfg.MODEL.ARGS.get("FIXED_BATCH")
        return DataLoader(pictures(), size, shuffle=True) if size else build_train_loader(cfg)

    @classmethod
    def build_evaluator(cls, cfg, name, output_dir):
        return DatasetEvaluator()


@HOOK_REGISTRY.register()
class StopsAtOnce(HookBase):
    def after_step(self):
        self.trainer.request_stop()
