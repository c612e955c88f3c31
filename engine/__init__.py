"""Hookline: Detectron2's training engine for any PyTorch model."""

import importlib
from types import ModuleType

from . import comm, hooks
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


def __getattr__(name: str) -> ModuleType:
    if name == "tasks":  # imported on first use
        return importlib.import_module("engine.tasks")
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
