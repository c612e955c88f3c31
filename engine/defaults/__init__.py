"""Building a trainer and its parts from a config."""

import importlib
from typing import Any

from engine.parallel import create_ddp_model as create_ddp_model

from .build import default_writers as default_writers
from .command_line import default_argument_parser as default_argument_parser
from .command_line import launch_from_args as launch_from_args
from .command_line import load_config as load_config
from .environment import default_setup as default_setup
from .fitting import fit as fit
from .trainer import DefaultTrainer as DefaultTrainer


def __getattr__(name: str) -> Any:
    if name == "DefaultPredictor":  # it is one of the tasks, which are imported on first use
        return importlib.import_module("engine.tasks.detection").DefaultPredictor
    raise AttributeError(f"module 'engine.defaults' has no attribute {name!r}")
