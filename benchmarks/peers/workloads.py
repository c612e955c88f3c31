"""Saves a config's model, batches and optimizer, so that every job trains the same ones."""

import functools
import gzip
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import nn

from engine import DefaultTrainer
from engine.benchmark.trainer import CACHED_BATCHES
from engine.config import get_cfg
from engine.launcher.placement import SHARE_GPUS_VARIABLE
from engine.solver.optimizers import accepted, optimizer_class
from engine.utils import seed_all_rng
from engine.utils.devices import available_cores

from .interleaved_runs import JobSpec

_SCRIPT = str(Path(__file__).with_name("peer_loops.py"))
# The peers have no schedule, and one weight decay for all parameters.
_COMMON = ["OUTPUT_DIR", "run", "SOLVER.MAX_ITER", "1000000000", "SOLVER.WEIGHT_DECAY_NORM", "None"]


class Workload:
    """`configs/benchmark/<name>.yaml` on `ranks` ranks, with its files in `folder`.

    Attributes:
        shares_gpus: there are more ranks than GPUs, so they exchange gradients over gloo.
        has_cpu_ranks: there are several ranks on the CPU, which can use shared memory.
    """

    def __init__(self, name: str, ranks: int, overrides: Sequence[str], folder: Path) -> None:
        self.ranks = ranks
        self._config = f"benchmark/{name}.yaml"
        self._overrides = [*_COMMON, *overrides]
        self._folder = folder
        self.cfg = get_cfg()
        self.cfg.merge_from_file(self._config)
        self.cfg.merge_from_list(self._overrides)
        self._on_cuda = self.cfg.MODEL.DEVICE.startswith("cuda")
        self.shares_gpus = self._on_cuda and ranks > torch.cuda.device_count()
        self.has_cpu_ranks = ranks > 1 and not self._on_cuda
        self.title = f"{name}, {ranks} rank{'s' * (ranks > 1)}"
        self.title += " sharing a GPU over gloo" if self.shares_gpus else ""
        self._save()

    def hookline(
        self,
        name: str = "Hookline",
        *overrides: str,
        cached: bool = True,
        environment: dict[str, str] | None = None,
    ) -> JobSpec:
        """Return a job that runs Hookline with its default hooks, writers and launcher."""
        command = [sys.executable, "-m", "benchmarks.peers.hookline_loop"]
        command += ["--config-file", self._config, "--num-gpus", str(self.ranks)]
        command += ["--batches", str(self._folder / "batches.pt")] if cached else []
        command += [
            *self._overrides,
            "MODEL.WEIGHTS",
            str(self._folder / "weights.pth"),
            *overrides,
        ]
        return JobSpec(name, self.ranks, [command], self._environment() | (environment or {}))

    def fit(self, name: str, *options: str, environment: dict[str, str] | None = None) -> JobSpec:
        """Return a job that runs `fit` on the peers' model and optimizer."""
        command = [sys.executable, "-m", "benchmarks.peers.fit_loop", *options]
        command += ["--ranks", str(self.ranks), "--device", self.cfg.MODEL.DEVICE]
        command += ["--workload", str(self._folder / "workload.pt")]
        return JobSpec(name, self.ranks, [command], self._environment() | (environment or {}))

    def peer(
        self,
        name: str,
        loop: str,
        *options: str,
        python: str = sys.executable,
        spawn: bool = False,
        baseline: str | None = None,
    ) -> JobSpec:
        """Return a job that runs `loop` of `peer_loops`. With `spawn`, a launcher starts it."""
        command = [python, _SCRIPT, loop, "--ranks", str(self.ranks), *options]
        command += ["--workload", str(self._folder / "workload.pt")]
        commands = [command] if spawn else [[*command, f"--rank={r}"] for r in range(self.ranks)]
        return JobSpec(name, self.ranks, commands, self._environment(), baseline)

    def loads_in(self, python: str) -> bool:
        """Return whether `python` can load the model. Another version's bytecode crashes it."""
        command = [python, "-c", "import sys; print(sys.implementation.cache_tag, end='')"]
        version = subprocess.check_output(command, text=True)
        return not self._engine_modules or version == sys.implementation.cache_tag

    def unpack_for_torchvision(self) -> None:
        """Put the IDX files where torchvision's `FashionMNIST` looks for them."""
        raw = self._folder / "FashionMNIST" / "raw"
        raw.mkdir(parents=True)
        for packed in Path(self.cfg.DATASETS.TRAIN[0]).parent.glob("*-ubyte.gz"):
            (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))

    def _environment(self) -> dict[str, str]:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        # The jobs run in temporary folders, and the clone need not be installed.
        paths = [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "OMP_NUM_THREADS": str(max(available_cores() // self.ranks, 1)),
            "GLOO_SOCKET_IFNAME": loopback,
            "NCCL_SOCKET_IFNAME": loopback,
            SHARE_GPUS_VARIABLE: str(int(self.shares_gpus)),
        }

    def _save(self) -> None:
        cfg, solver = self.cfg.clone(), self.cfg.SOLVER
        cfg.MODEL.DEVICE = "cpu"  # only the jobs use GPU memory
        seed_all_rng(0)
        model: Any = DefaultTrainer.build_model(cfg)
        batches = list(itertools.islice(DefaultTrainer.build_train_loader(cfg), CACHED_BATCHES))
        torch.save(batches, self._folder / "batches.pt")
        torch.save({"model": model.state_dict()}, self._folder / "weights.pth")
        optimizer = optimizer_class(solver.OPTIMIZER)
        settings = {
            "lr": solver.BASE_LR,
            "momentum": solver.MOMENTUM,
            "weight_decay": solver.WEIGHT_DECAY,
        }
        workload = {
            "model": _plain_network(model),
            "batches": [[inputs, targets.flatten()] for inputs, targets in batches],
            "batch_size": solver.IMS_PER_BATCH,
            "cuda": self._on_cuda,
            "bfloat16": solver.AMP.ENABLED,
            "optimizer": functools.partial(optimizer, **accepted(optimizer, settings)),
        }
        modules = {type(layer).__module__ for layer in workload["model"].modules()}
        self._engine_modules = [name for name in modules if name.startswith("engine.")]
        with _pickle_by_value(self._engine_modules):
            torch.save(workload, self._folder / "workload.pt", cloudpickle)


def _plain_network(model: Any) -> nn.Module:
    """Return the layers of `model`, which map the inputs to one row of scores per target."""
    if hasattr(model, "layers") or hasattr(model, "network"):
        return _use_torch_classes(model.layers if hasattr(model, "layers") else model.network)
    return nn.Sequential(*model.pipeline_layers(), nn.Flatten(0, 1))  # a language model


@contextmanager
def _pickle_by_value(modules: Sequence[str]) -> Iterator[None]:
    """Make cloudpickle store the layers' code, because the peers must not import Hookline."""
    with ExitStack() as undo:
        for module in (sys.modules[name] for name in modules):
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _use_torch_classes(model: nn.Module) -> nn.Module:
    """Replace Hookline's layer classes, which differ only in initialization, with torch's."""
    for module in model.modules():
        module.__class__ = next(
            kind for kind in type(module).__mro__ if not kind.__module__.startswith("engine.")
        )
    return model
