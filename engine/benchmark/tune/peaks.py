"""Each candidate's peak memory, predicted or measured in processes of their own."""

import functools
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from engine import comm, huggingface
from engine.benchmark.memory.batches import CachedBatches
from engine.benchmark.memory.data_scan import DataScan
from engine.benchmark.memory.dry_run import DryRunTrainer, dry_run, with_overrides
from engine.benchmark.memory.predict import Predictor
from engine.benchmark.trainer import temporary_run
from engine.config import CfgNode
from engine.launcher.placement import Placement
from engine.memory.torch_internals import without_dispatch_modes
from engine.parallel import unwrap_model
from engine.parallel.splitting import count_samples
from engine.protocols import HasPipelineLayers, HasTensorPlan, implements
from engine.utils import InputError

from .isolation import Channel, Failure, IsolatedJob
from .time_limit import TimeLimit

Changes = dict[str, Any]  # values by dotted key

# A dry run is not compiled and has no workers, and it counts only tensors.
_WITHOUT_EFFECT = (
    *("MODEL.COMPILE.", "DATALOADER.", "NUM_THREADS", "KEEP_FREED_MEMORY"),
    *("CUDNN_BENCHMARK", "FLOAT32_PRECISION"),
)
OTHER_BATCH = (
    "The loader's batch size does not follow these settings, so the global batch would change."
)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


@dataclass(frozen=True)
class ModelTraits:
    """What decides which settings are worth trying. The defaults rule none out."""

    has_batch_norm: bool = False
    has_dropout: bool = False
    has_convolutions: bool = True
    has_pipeline_layers: bool = True
    has_tensor_plan: bool = True
    has_fixed_shapes: bool = True
    gradient_bytes: float = math.inf

    @classmethod
    def of(cls, trainer: DryRunTrainer) -> "ModelTraits":
        model = unwrap_model(trainer.model)
        modules, parameters = list(model.modules()), list(model.parameters())
        return cls(
            any(isinstance(each, _BATCH_NORMS) and each.training for each in modules),
            any(isinstance(each, nn.Dropout) and each.p > 0 for each in modules),
            any(parameter.ndim == 4 for parameter in parameters),
            implements(model, HasPipelineLayers),
            any(
                implements(m, HasTensorPlan) or huggingface.tensor_parallel_plan(m) for m in modules
            ),
            not trainer.batches.scan.sizes_vary,
            sum(p.numel() * p.element_size() for p in parameters if p.requires_grad),
        )


def batch_size_of(loader: Any, batch: Any) -> int | None:
    """Return the number of samples in a `batch` of `loader`, if it can be told."""
    with suppress(InputError):
        return getattr(loader, "batch_size", None) or count_samples(batch)
    return None


class _CheckedBatches(CachedBatches):
    """Refuses micro-batches of another size than the first, if the loader would not follow."""

    def __init__(self, scan: DataScan) -> None:
        super().__init__(1, scan)
        self._ratios: dict[int, float | None] = {}  # of the loader's size to the one asked for

    def fetch(self, build_loader: Callable[[], Iterable[Any]], size: int, per_step: int) -> None:
        build_loader = functools.cache(build_loader)
        super().fetch(build_loader, size, per_step)
        if size not in self._ratios:
            with without_dispatch_modes():
                loader = build_loader()
                batch = next(iter(loader)) if self._ratios else self._fetched[0]
                found = batch_size_of(loader, batch)
            self._ratios[size] = found and found / size
        if self._ratios[size] != next(iter(self._ratios.values())):
            raise InputError(OTHER_BATCH)


class Peaks:
    """The memory that the fullest rank needs with changes to `cfg`. Results are remembered.

    Attributes:
        traits: the model's, once a prediction has succeeded.
        notes: the predictor's, including how far it has looked through the data.
    """

    def __init__(
        self, cfg: CfgNode, world_size: int, limit: TimeLimit, scan_seconds: float
    ) -> None:
        self.traits = ModelTraits()
        self.notes: list[str] = []
        self._cfg, self._world_size = cfg, world_size
        self._limit, self._scan_seconds = limit, scan_seconds
        self._predictor: IsolatedJob | None = None
        self._usual_seconds = math.inf
        self._predicted: dict[Any, int | Failure] = {}
        self._measured: dict[Any, int] = {}

    def predict(self, changes: Changes) -> int | Failure:
        """Return the peak in bytes, or why there is no prediction."""
        if (key := _key(changes)) not in self._predicted:
            try:
                self._predicted[key] = self._ask_predictor(dict(key))
            except Failure as failure:
                self._predicted[key] = failure
        return self._predicted[key]

    def _ask_predictor(self, changes: Changes) -> int | Failure:
        began = time.monotonic()
        if not (self._predictor and self._predictor.is_running):
            arguments = self._cfg, self._world_size, self._scan_seconds
            self._predictor = IsolatedJob(Placement(1, "cpu"), self._limit, _predict, *arguments)
            if isinstance(self._predicted.get(()), int):  # the later ones are compared with it
                self._predictor.ask({})
        # Sharding for many ranks takes longer to simulate than the starting config may.
        timeout = self._limit.timeout(2 * self._usual_seconds)
        reply = self._predictor.ask(changes, timeout)
        if self._usual_seconds == math.inf:
            self._usual_seconds = time.monotonic() - began
        peak, *findings = reply
        if findings:
            self.traits, self.notes = findings
        return peak

    def measure(self, changes: Changes, placement: Placement, timeout: float) -> int:
        """Return the peak of real ranks on the largest batch. Raises `Failure`."""
        if (key := _key(changes)) not in self._measured:
            cfg = with_overrides(self._cfg, dict(key))
            job = IsolatedJob(placement, self._limit, _measure, cfg, self._scan_seconds)
            self._measured[key] = job.receive(timeout + self._scan_seconds)
            job.stop()
        return self._measured[key]

    def close(self) -> None:
        if self._predictor:
            self._predictor.stop()


def _key(changes: Changes) -> tuple[tuple[str, Any], ...]:
    return tuple(
        sorted(item for item in changes.items() if not item[0].startswith(_WITHOUT_EFFECT))
    )


def _predict(channel: Channel, cfg: CfgNode, world_size: int, scan_seconds: float) -> None:
    cfg = with_overrides(cfg, {"OUTPUT_DIR": channel.folder, "MODEL.COMPILE.ENABLED": False})
    predictor, traits = Predictor(cfg, world_size, None, scan_seconds), []
    predictor.after_dry_run = lambda trainer: traits.append(ModelTraits.of(trainer))
    predictor.batches = _CheckedBatches(predictor.batches.scan)
    while True:
        changed = with_overrides(predictor.cfg, channel.receive())
        try:
            peak = max(rank.needed_bytes for rank in predictor.predict(changed)[1])
            reply: Any = peak, traits[0], [*predictor.notes, str(predictor.batches.scan)]
        except Exception as error:  # a new process would have to look through the data again
            reply = [Failure.of(error)]
        torch.cuda.empty_cache()
        channel.reply(reply)


def _measure(channel: Channel, cfg: CfgNode, scan_seconds: float) -> None:
    batches = CachedBatches(1, DataScan(cfg, scan_seconds))
    with temporary_run(cfg, channel.folder) as cfg:
        memory, _ = dry_run(cfg, batches, save=False)
        channel.reply(max(comm.all_gather(memory.needed_bytes)))
