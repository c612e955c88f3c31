"""How fast training goes, and what it takes."""

import datetime
import logging
import math
from time import perf_counter

import psutil
import torch

from engine.loop.hook_base import Priority
from engine.train_loop import HookBase

from .registry import HOOK_REGISTRY

logger = logging.getLogger(__name__)


@HOOK_REGISTRY.register()
class IterationTimer(HookBase):
    """Records each step's seconds as `time`, leaving out the first `warmup_iter` of a launch."""

    priority = Priority.TIMER

    def __init__(self, warmup_iter: int = 3) -> None:
        self._warmup_iter = warmup_iter
        self.before_train()

    def before_train(self) -> None:
        self._train_began = self._step_began = perf_counter()
        self._steps = 0
        self._seconds = 0.0

    def before_step(self) -> None:
        self._step_began = perf_counter()

    def after_step(self) -> None:
        seconds = perf_counter() - self._step_began
        self._steps += 1
        if self._steps > self._warmup_iter:
            self._seconds += seconds
            self.trainer.storage.put_scalar("time", seconds)

    def after_train(self) -> None:
        total = datetime.timedelta(seconds=round(perf_counter() - self._train_began))
        timed = self._steps - self._warmup_iter
        speed = f", at {self._seconds / timed:.4f} s each without hooks" if timed > 0 else ""
        logger.info("Ran %d iterations in %s%s.", self._steps, total, speed)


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

    def after_step(self) -> None:
        trainer = self.trainer
        done = trainer.iter + 1
        if done % self._period and not trainer.is_last_step:
            return
        (then, began), self._since = self._since, (done, perf_counter())
        if self._since[1] - self._rss[0] > 0.25:  # asking the system takes as long as a tiny step
            self._rss = self._since[1], self._process.memory_info().rss / 2**20
        values = {"epoch": trainer.epoch, "memory/rss_mb": self._rss[1]}
        if done > then:
            samples = (done - then) * self._samples_per_step
            values["samples_per_second"] = samples / (self._since[1] - began)
        if torch.cuda.is_initialized():
            values["memory/max_allocated_mb"] = torch.cuda.max_memory_allocated() / 2**20
        trainer.storage.put_scalars(**values, smoothing_hint=False)
