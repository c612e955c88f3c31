"""`--task checkpoint`: how long a periodic save blocks training, compared with fvcore's save."""

import os
import statistics
from collections import defaultdict
from typing import Any

from fvcore.common.checkpoint import Checkpointer
from tabulate import tabulate

from engine import DefaultTrainer, HookBase
from engine.config import CfgNode
from engine.hooks import CallbackHook, PeriodicCheckpointer, Priority
from engine.utils import InputError

from .timing import TimingOptions, clock, show, summarize

_STEPS_PER_ROUND = 10


class _SaveTimer(HookBase):
    """Times the checkpoint hook that runs just before it, and then a save by fvcore."""

    priority = Priority.CHECKPOINT + 1

    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.started = 0.0
        self.size = 0

    def start(self, _: object) -> None:
        self.started = clock()

    def after_step(self) -> None:
        trainer = self.trainer
        if (trainer.iter + 1) % _STEPS_PER_ROUND:
            return
        self.seconds["held_up"].append(clock() - self.started)
        trainer.checkpointer.wait()
        self.seconds["on_disk"].append(clock() - self.started)
        folder, writes = trainer.checkpointer.save_dir, trainer.checkpointer.save_to_disk
        plain = Checkpointer(trainer.model, folder, save_to_disk=writes, trainer=trainer)
        started = clock()
        plain.save(f"plain_{trainer.iter}")
        self.seconds["fvcore"].append(clock() - started)
        if writes:
            self.size = os.path.getsize(plain.get_checkpoint_file())
            os.unlink(plain.get_checkpoint_file())


def measure_checkpoint(cfg: CfgNode, options: TimingOptions) -> dict[str, Any]:
    """Time a save every few steps. The first one allocates buffers, so it is reported apart."""
    timer = _SaveTimer()

    class Trainer(DefaultTrainer):
        def build_hooks(self) -> list[HookBase]:
            saver = PeriodicCheckpointer(self.checkpointer, _STEPS_PER_ROUND, max_to_keep=1)
            return [CallbackHook(after_step=timer.start), saver, timer]

    trainer = Trainer(cfg)
    if trainer.strategy.sharded:
        raise InputError(
            f"fvcore cannot save under {trainer.strategy.name}. Measure under plain ddp."
        )
    trainer.max_iter = (options.rounds + 1) * _STEPS_PER_ROUND + 1
    trainer.train()
    seconds = timer.seconds
    later = {name: values[1:] for name, values in seconds.items()}
    shares = [ours / theirs for ours, theirs in zip(later["held_up"], later["fvcore"], strict=True)]
    return {
        "bytes": timer.size,
        "first_held_up": seconds["held_up"][0],
        **later,
        "share": statistics.median(shares),
    }


def format_checkpoint(result: dict[str, Any]) -> str:
    names = {
        "held_up": "Hookline blocks training",
        "on_disk": "Hookline's file is checked and synced",
        "fvcore": "fvcore's save, not synced",
    }
    rows = [(label, show(summarize(result[name]), 1000, 1)) for name, label in names.items()]
    return (
        f"{tabulate(rows, ['', 'ms: median (range)'], disable_numparse=True)}\n"
        f"A save of {result['bytes'] / 1e6:.0f} MB blocks training for {result['share']:.3f} of "
        f"fvcore's time. The first save, which allocates buffers, takes "
        f"{result['first_held_up'] * 1e3:.0f} ms."
    )
