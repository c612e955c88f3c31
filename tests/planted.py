"""Faults for recovery to handle: in the quick start's data, and in any model's passes."""

import json

import pytest
import torch

from engine import HookBase, comm
from engine.data import DatasetCatalog, build_train_loader
from engine.hooks import HOOK_REGISTRY
from engine.modeling import META_ARCH_REGISTRY
from engine.parallel import unwrap_model
from engine.tasks.classification.model import ImageClassifier

NAN, UNREADABLE, HUGE = [700], [31, 1002], [416]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
JOB_DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])]


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def incidents_of(run):
    return [json.loads(line) for line in (run.folder / "incidents.json").read_text().splitlines()]


def outline(records):
    return [(record["iteration"], record["kind"], record["action"]) for record in records]


def run_out_of_memory(device="cpu"):
    torch.empty(2**60, dtype=torch.uint8, device=device)


class PlantedDigits(torch.utils.data.Dataset):
    deterministic = True

    def __init__(self):
        self.digits = DatasetCatalog.get("digits_train")

    def __len__(self):
        return len(self.digits)

    def __getitem__(self, index):
        if index in UNREADABLE:
            raise OSError("image file is truncated")
        factor = float("nan") if index in NAN else 1e6 if index in HUGE else 1.0
        return self.digits.images[index] * factor, self.digits.labels[index]


@META_ARCH_REGISTRY.register()
class PlantedClassifier(ImageClassifier):
    @classmethod
    def build_train_loader(cls, cfg):
        return build_train_loader(cfg, dataset=PlantedDigits())


@HOOK_REGISTRY.register()
class Plant(HookBase):
    """Makes the `layer`-th linear layer do `what` on one rank, in the iterations `at`.

    It is `nan`, `huge`, or `memory`, which fails only if the batch has over `fits` samples.
    """

    def __init__(self, what, at, phase="forward", rank=0, fits=0, layer=0):
        self.what, self.at, self.phase = what, at, phase
        self.rank, self.fits, self.layer = rank, fits, layer

    def before_train(self):
        modules = unwrap_model(self.trainer.model).modules()
        layers = [module for module in modules if isinstance(module, torch.nn.Linear)]
        layers[self.layer].register_forward_hook(self.on_forward)

    def on_forward(self, module, inputs, output):
        is_due = self.trainer.iter in self.at and self.rank in (comm.get_rank(), "all")
        if not (is_due and module.training and output.requires_grad) or output.is_meta:
            return None
        if self.phase == "forward":
            return self.spoil(output)
        output.register_hook(self.spoil)
        return None

    def spoil(self, tensor):
        if self.what == "memory":
            return run_out_of_memory(tensor.device) if len(tensor) > self.fits else None
        return tensor * (float("nan") if self.what == "nan" else 1e6)


@HOOK_REGISTRY.register()
class Damage(HookBase):
    """Ruins the weights in the update whose data ends at `position`."""

    def __init__(self, position):
        self.position = position

    def after_step(self):
        if self.trainer.data_loader.position == self.position:
            with torch.no_grad():
                [*self.trainer.model.parameters()][-2].mul_(1e30)


def plant(what, *at, **options):
    return {"NAME": "Plant", "what": what, "at": list(at), **options}


def planting(*hooks):
    """The overrides that give the test project these hooks."""
    return ["IMPORTS", "[tests.project, tests.planted]", "HOOKS", json.dumps(hooks)]
