"""Hookline: Detectron2's training engine for any PyTorch model."""

from . import comm, hooks
from .defaults import (
    DefaultTrainer,
    default_argument_parser,
    default_setup,
    default_writers,
    launch_from_args,
    load_config,
)
from .launcher import launch
from .parallel import create_ddp_model
from .train_loop import AMPTrainer, HookBase, SimpleTrainer, TrainerBase

# isort: split
from . import tasks as tasks  # registers the built-in models and data sets

__all__ = [
    "AMPTrainer",
    "DefaultTrainer",
    "HookBase",
    "SimpleTrainer",
    "TrainerBase",
    "comm",
    "create_ddp_model",
    "default_argument_parser",
    "default_setup",
    "default_writers",
    "hooks",
    "launch",
    "launch_from_args",
    "load_config",
]
