"""A `DefaultTrainer` that is timed in rounds and writes only to a temporary folder."""

import itertools
import logging
import os
import sys
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, TypeVar

from engine import DefaultTrainer, HookBase, comm, default_setup
from engine.config import CfgNode
from engine.data.feed import make_feed
from engine.hooks import EvalHook, PreciseBN
from engine.hooks.summary import ModelSummary
from engine.loop.hook_base import Priority
from engine.utils.devices import device_of
from engine.utils.errors import RunError

from .timing import TimingOptions, clock

T = TypeVar("T")
# A generator that yields the number of steps to train next, and returns its result.
Measurement = Generator[int, None, T]

CACHED_BATCHES = 8


def as_long_list(batches: Iterable[Any]) -> list[Any]:
    """Repeat `batches`. Around each read of an iterator, the trainer would watch the generators."""
    return list(itertools.islice(itertools.cycle(batches), 1024 * CACHED_BATCHES))


@contextmanager
def temporary_run(cfg: CfgNode, parent: str | None = None) -> Iterator[CfgNode]:
    """Set `cfg` up in a temporary run folder in `parent`. Only warnings reach the console."""
    warnings = logging.StreamHandler(sys.stderr)
    warnings.setLevel(logging.WARNING if comm.is_main_process() else logging.CRITICAL)
    with (
        tempfile.TemporaryDirectory(
            prefix="hookline-", dir=parent, ignore_cleanup_errors=True
        ) as folder,
        open(os.devnull, "w") as nowhere,
        redirect_stdout(nowhere),
    ):
        cfg.defrost()
        cfg.OUTPUT_DIR = folder
        cfg.WRITERS = []  # a tracker would record the benchmark as a run
        cfg.TEST.EXPECTED_RESULTS = []
        cfg.RECOVERY.ROLLBACKS = cfg.RECOVERY.BAD_SAMPLES = 0  # they need checkpoints and indices
        cfg.freeze()
        default_setup(cfg, None)
        logging.getLogger("engine").addHandler(warnings)
        try:
            yield cfg
        finally:
            logging.getLogger("engine").removeHandler(warnings)


class BenchmarkTrainer(DefaultTrainer):
    """The config's trainer with its hooks and writers, but without evaluation and checkpoints."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__(cfg)
        self.resume_or_load(resume=False)

    def build_hooks(self) -> list[HookBase]:
        return [
            hook
            for hook in super().build_hooks()
            if hook.priority not in (Priority.SELECTION, Priority.CHECKPOINT)
            and not isinstance(hook, EvalHook | PreciseBN | ModelSummary)
        ]

    def replay_cached_batches(self) -> list[Any]:
        """From now on, cycle through a few batches that stay on the device. Returns them."""
        feed = make_feed(self.data_loader, device_of(self.model))
        batches = list(itertools.islice(feed, CACHED_BATCHES))
        self.data_loader = as_long_list(batches)
        return batches

    def measure(self, measurement: Measurement[T]) -> T:
        """Train for the steps that `measurement` yields, and return its result."""
        hook = _MeasurementHook(measurement)
        self.register_hooks([hook])
        self.max_iter = 10**9  # the schedule keeps the config's length
        self.train()
        if not hook.results:
            raise RunError(f"Training stopped before the benchmark was over: {self.stop_reason}")
        return hook.results[0]

    def time_steps(self, steps: int) -> Measurement[float]:
        """`timing.time_steps` for the trainer's own loop."""
        comm.synchronize()
        start = clock()
        yield steps
        return max(comm.all_gather(clock() - start)) / steps

    def warm_up(self, options: TimingOptions) -> Measurement[int]:
        """Run the untimed steps, and return the number of steps in a round."""
        yield options.warmup
        return options.steps_per_round((yield from self.time_steps(2)))


class _MeasurementHook(HookBase):
    priority = float("inf")

    def __init__(self, measurement: Measurement[Any]) -> None:
        self.results: list[Any] = []
        self._measurement = measurement
        self._steps_left = 1

    def after_step(self) -> None:
        self._steps_left -= 1
        if self._steps_left == 0:
            try:
                self._steps_left = next(self._measurement)
            except StopIteration as end:
                self.results.append(end.value)
                self.trainer.request_stop("the benchmark is over")
