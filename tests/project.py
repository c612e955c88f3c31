"""A user's project, as `IMPORTS` brings it in: random in every way, and able to fail on cue."""

import ctypes
import json
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from engine import HookBase, comm
from engine.data import DatasetCatalog, MetadataCatalog
from engine.evaluation import EVALUATOR_REGISTRY, DatasetEvaluator
from engine.hooks import HOOK_REGISTRY
from engine.modeling import META_ARCH_REGISTRY
from engine.utils import InputError


class Noisy(torch.utils.data.Dataset):
    """Augments with all three generators."""

    def __init__(self, size, noise):
        generator = torch.Generator().manual_seed(size)
        self.inputs = torch.randn(size, 6, generator=generator)
        self.noise = noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        clean = self.inputs[index]
        jitter = torch.randn(6) + np.random.rand() + random.random()
        return {"x": clean + self.noise * jitter, "y": clean[:2].sin(), "index": index}


class Fragile(Noisy):
    """Fails once for each file that appears in the folder `TEST_CUES`, as the file's name says.

    A name may end in `@rank,index`. An index alone is not enough, since the ranks load ahead.
    """

    def __getitem__(self, index):
        for cue in Path(os.environ["TEST_CUES"]).iterdir():
            what, _, where = cue.name.partition("@")
            if where not in ("", f"{os.environ.get('RANK')},{index}"):
                continue
            try:
                cue.unlink()
            except FileNotFoundError:  # another process has taken it
                continue
            if what == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            raise (InputError if what == "unreadable" else KeyError)(f"{what} on cue")
        return super().__getitem__(index)


class Corrupt(Noisy):
    def __getitem__(self, index):
        if index % 20 == 7:
            raise InputError(f"Sample {index} is corrupt.")
        return super().__getitem__(index)


DatasetCatalog.register("corrupt", lambda: Corrupt(100, 0.1))
DatasetCatalog.register("fragile", lambda: Fragile(100, 0.1))
DatasetCatalog.register("noisy", lambda: Noisy(100, 0.1))
DatasetCatalog.register("clean", lambda: Noisy(25, 0.0))
DatasetCatalog.register("two_samples", lambda: Noisy(2, 0.0))
for name in ("clean", "two_samples"):
    MetadataCatalog.get(name).evaluator_type = "SquaredError"

cues = {}  # what a Fault hook has asked of the model and the evaluator


@META_ARCH_REGISTRY.register()
class Regressor(nn.Module):
    def __init__(self, cfg):
        super().__init__()
        args = cfg.MODEL.ARGS
        width = args.get("width", 16)
        dropout = nn.Dropout(args.get("dropout", 0.2))
        stochastic = [nn.BatchNorm1d(width), dropout] if args.get("random", True) else []
        self.layers = nn.Sequential(
            nn.Linear(6, width), *stochastic, nn.Tanh(), nn.Linear(width, 2)
        )
        self.trace = args.get("trace")

    def tensor_parallel_plan(self):
        last = f"layers.{len(self.layers) - 1}"
        if len(self.layers) == 3:
            return {"layers.0": "colwise", last: "rowwise"}
        return {"layers.0": "colwise_gather_output", last: "rowwise_split_input"}  # for BatchNorm

    def forward(self, batch):
        output = self.layers(batch["x"])
        if not self.training:
            cues.pop("process", lambda: None)()
            return output
        if self.trace:
            with open(f"{self.trace}.{comm.get_rank()}", "a") as file:
                print(json.dumps([cues["iteration"], batch["x"].tolist()]), file=file)
        fit = (output - batch["y"]).square().mean()
        return {
            "loss_fit": fit * cues.pop("loss_factor", 1),
            "loss_size": output.abs().mean() / 100,
        }


@EVALUATOR_REGISTRY.register()
class SquaredError(DatasetEvaluator):
    def reset(self):
        self.errors = []

    def process(self, inputs, outputs):
        self.errors += (outputs - inputs["y"]).square().mean(1).tolist()

    def evaluate(self):
        cues.pop("evaluate", lambda: None)()
        errors = [error for part in comm.gather(self.errors) for error in part]
        if errors:
            return {"fit": {"error": sum(errors) / len(errors), "samples": len(errors)}}


@HOOK_REGISTRY.register()
class Nudge(HookBase):
    """Has state of its own on each rank, reads the evaluations, and feeds both into training."""

    def __init__(self, size=1e-3):
        self.size = size
        self.walk = np.zeros(2)
        self.evaluations = 0

    def before_step(self):
        cues["iteration"] = self.trainer.iter

    def after_backward(self):
        self.walk += np.random.randn(2)
        shift = self.size * (sum(comm.all_gather(self.walk.sum())) + self.evaluations)
        self.trainer.model.layers[-1].bias.grad += shift
        self.trainer.storage.put_scalar("nudge", shift)

    def after_step(self):
        latest = self.trainer.storage.latest().get("fit/error")
        self.evaluations += bool(latest and latest[1] == self.trainer.iter)

    def state_dict(self):
        return {"walk": self.walk, "evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.walk, self.evaluations = state["walk"], state["evaluations"]


@HOOK_REGISTRY.register()
class Fault(HookBase):
    """Does `what` on one rank at iteration `at`: in the step, or in the next evaluation.

    With `once`, a file of that name records that it has happened.
    """

    def __init__(self, what, at, rank=0, where="step", once=None, seconds=600):
        self.what, self.at, self.rank, self.where = what, at, rank, where
        self.once, self.seconds = once, seconds

    def before_step(self):
        if (self.trainer.iter, comm.get_rank()) != (self.at, self.rank):
            return
        if self.once and os.path.exists(self.once):
            return
        if self.once:
            Path(self.once).touch()
        if self.where == "step":
            self.strike()
        else:
            cues[self.where] = self.strike

    def after_step(self):
        # These also end a background save, so the latest checkpoint would depend on the disk.
        if self.trainer.iter == self.at - 1 and self.what in ("SIGKILL", "deadlock with the GIL"):
            self.trainer.checkpointer.wait()
            comm.synchronize()

    def strike(self):
        if self.what == "raise":
            raise ZeroDivisionError("the fault struck")
        if self.what == "hang":
            time.sleep(self.seconds)
        elif self.what in ("deadlock", "deadlock with the GIL"):  # no signal interrupts these
            libc = (ctypes.CDLL if self.what == "deadlock" else ctypes.PyDLL)(None)
            mutex = ctypes.create_string_buffer(256)
            for _ in range(2):
                libc.pthread_mutex_lock(mutex)
        elif self.what == "nan":
            cues["loss_factor"] = float("nan")
        elif self.what == "stop":
            self.trainer.request_stop("on cue")
        else:
            os.kill(os.getpid(), getattr(signal, self.what))


@HOOK_REGISTRY.register()
class Slow(HookBase):
    def __init__(self, seconds):
        self.seconds = seconds

    def after_step(self):
        time.sleep(self.seconds)


@HOOK_REGISTRY.register()
class Pause(HookBase):
    """Waits before iteration `at` until the file `until` exists."""

    def __init__(self, at, until):
        self.at, self.until = at, until

    def before_step(self):
        while self.trainer.iter == self.at and not os.path.exists(self.until):
            time.sleep(0.02)


@HOOK_REGISTRY.register()
class RecordSteps(HookBase):
    """Appends each iteration whose update is done to the file at `path`."""

    priority = 0

    def __init__(self, path):
        self.path = path

    def after_step(self):
        if comm.is_main_process():
            with open(self.path, "a") as file:
                file.write(f"{self.trainer.iter}\n")
