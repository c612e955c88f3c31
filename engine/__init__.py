"""Hookline: Detectron2's training engine for any PyTorch model."""

import importlib
from typing import Any

from . import comm, defaults, hooks
from .defaults import (
    DefaultTrainer,
    default_argument_parser,
    default_setup,
    default_writers,
    fit,
    launch_from_args,
    load_config,
)
from .launcher import launch
from .loop.state import StepResult
from .parallel import create_ddp_model
from .train_loop import AMPTrainer, HookBase, SimpleTrainer, TrainerBase

__all__ = [
    "AMPTrainer",
    "DefaultTrainer",
    "HookBase",
    "SimpleTrainer",
    "StepResult",
    "TrainerBase",
    "comm",
    "create_ddp_model",
    "default_argument_parser",
    "default_setup",
    "default_writers",
    "fit",
    "hooks",
    "launch",
    "launch_from_args",
    "load_config",
]

# As in Detectron2, these are not in `__all__`: `import *` would hide torch's `LRScheduler`.
_DETECTRON2_HOOKS = (
    *("BestCheckpointer", "CallbackHook", "EvalHook", "IterationTimer", "LRScheduler", "PreciseBN"),
    *("PeriodicCheckpointer", "PeriodicWriter", "TorchMemoryStats", "TorchProfiler"),
)


def __getattr__(name: str) -> Any:
    if name in _DETECTRON2_HOOKS:
        return getattr(hooks, name)
    if name == "DefaultPredictor":
        return defaults.DefaultPredictor
    if name == "tasks":  # imported on first use
        return importlib.import_module("engine.tasks")
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
