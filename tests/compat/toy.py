"""A small model and its data, for trainers in the style of Detectron2's projects."""

import os
import weakref

import pytest
import torch
from torch import nn

import engine

STEPS = 10
SAMPLES = [{"x": n / 7, "width": 2 + n % 2, "height": 2} for n in range(14)]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, batch):
        return {"loss": (self.layers(torch.stack([each["x"] for each in batch])) - 1).pow(2).mean()}


def augment(sample):
    return sample | {"x": sample["x"] + torch.rand(2)}


class Crash(engine.HookBase):
    def __init__(self, at):
        self.at = at

    def before_step(self):
        if self.trainer.iter == self.at:
            raise RuntimeError("planted")


def train(kind, cfg, *hooks, resume=False):
    trainer = kind(cfg)
    trainer.register_hooks(hooks)
    trainer.resume_or_load(resume=resume)
    trainer.train()
    return trainer


def crashed_and_resumed(d2, kind, at=6):
    with pytest.raises(RuntimeError, match="planted"):
        train(kind, d2.cfg("resumed"), Crash(at))
    resumed = train(kind, d2.cfg("resumed"), resume=True)
    assert resumed.start_iter == 4
    return resumed


def assert_same_weights(trainer, other):
    torch.testing.assert_close(trainer.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)


def load(trainer, name="model_final.pth"):
    return torch.load(os.path.join(trainer.cfg.OUTPUT_DIR, name), weights_only=True)


def building_its_parts(d2, inner, names_the_trainer=True):
    class Builder(d2.Trainer):
        def __init__(self, cfg):
            super(d2.engine.DefaultTrainer, self).__init__()
            model = self.build_model(cfg)
            optimizer = self.build_optimizer(cfg, model)
            model = d2.defaults.create_ddp_model(model, broadcast_buffers=False)
            self._trainer = inner(model, self.build_train_loader(cfg), optimizer)
            self.scheduler = self.build_lr_scheduler(cfg, optimizer)
            saved = {"optimizer": optimizer, "scheduler": self.scheduler}
            saved = {"trainer": weakref.proxy(self)} if names_the_trainer else saved
            self.checkpointer = d2.checkpoint.DetectionCheckpointer(model, cfg.OUTPUT_DIR, **saved)
            self.start_iter, self.max_iter, self.cfg = 0, cfg.SOLVER.MAX_ITER, cfg
            self.register_hooks(self.build_hooks())

    return Builder
