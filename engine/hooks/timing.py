"""Hooks that record step time, throughput and process memory."""

import datetime
import logging
import math
from time import perf_counter
from typing import Any

import psutil
import torch

from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.utils.devices import device_of

logger = logging.getLogger(__name__)


@HOOK_REGISTRY.register()
class IterationTimer(HookBase):
    """Records each step's seconds as `time`, from a launch's `warmup_iter`-th step on.

    On a GPU the host only queues a step's work, so CUDA events time it. The step does not wait for
    them: they are read once they have completed, or when the storage is read.
    """

    priority = Priority.TIMER

    def __init__(self, warmup_iter: int = 3) -> None:
        self._warmup_iter = warmup_iter
        self.before_train()

    def before_train(self) -> None:
        self._stream = _stream_of(self.trainer)
        self._train_began = perf_counter()
        self._steps = self._timed_steps = 0
        self._seconds = 0.0
        self._step_began = self._now()

    def before_step(self) -> None:
        self._step_began = self._now()

    def after_step(self) -> None:
        self._steps += 1
        if self._steps < self._warmup_iter:
            return
        storage, began, ended = self.trainer.storage, self._step_began, self._now()
        if self._stream is None:
            return storage.put_scalar("time", self._add_to_total(ended - began))

        def read() -> float:
            if not ended.query():
                ended.synchronize()
            return self._add_to_total(began.elapsed_time(ended) / 1000)

        storage.put_deferred("time", read, is_ready=ended.query)

    def after_train(self) -> None:
        total = datetime.timedelta(seconds=round(perf_counter() - self._train_began))
        timed = self._timed_steps
        speed = f", at {self._seconds / timed:.4f} s each without hooks" if timed else ""
        logger.info("Ran %d iterations in %s%s.", self._steps, total, speed)

    def _now(self) -> Any:
        """Return the host's clock or, on a GPU, an event recorded after the queued work."""
        if self._stream is None:
            return perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def _add_to_total(self, seconds: float) -> float:
        self._seconds += seconds
        self._timed_steps += 1
        return seconds


def _stream_of(trainer: Any) -> "torch.cuda.Stream | None":
    """Return the current CUDA stream of the trainer's model, or else of the current GPU."""
    if trainer is None or not torch.cuda.is_initialized():
        return None
    device = device_of(trainer.model) if hasattr(trainer, "model") else torch.device("cuda")
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


class RunStatistics(HookBase):
    """Records the epoch, the throughput and this process's memory, every `period` steps."""

    priority = Priority.WRITER - 1

    def __init__(self, samples_per_step: int, period: int) -> None:
        self._samples_per_step = samples_per_step
        self._period = period
        self._process = psutil.Process()
        self._rss = (-math.inf, 0.0)  # when it was read, and its megabytes

    def before_train(self) -> None:
        self._since = (self.trainer.start_iter, perf_counter())

    def after_rollback(self) -> None:
        self._since = (self.trainer.iter + 1, perf_counter())

    def after_step(self) -> None:
        trainer = self.trainer
        done = trainer.iter + 1
        if done % self._period and not trainer.is_last_step:
            return
        (then, began), self._since = self._since, (done, perf_counter())
        if self._since[1] - self._rss[0] > 0.25:  # reading the RSS takes as long as a tiny step
            self._rss = self._since[1], self._process.memory_info().rss / 2**20
        values = {"epoch": trainer.epoch, "memory/rss_mb": self._rss[1]}
        if done > then:
            samples = (done - then) * self._samples_per_step
            values["samples_per_second"] = samples / (self._since[1] - began)
        if torch.cuda.is_initialized():
            values["memory/max_allocated_mb"] = torch.cuda.max_memory_allocated() / 2**20
        trainer.storage.put_scalars(**values, smoothing_hint=False)
