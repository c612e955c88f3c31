"""Config in, wired objects out."""

from .command_line import default_argument_parser, launch_from_args, load_config
from .environment import default_setup
from .trainer import DefaultTrainer
from .wiring import default_writers

__all__ = [
    "DefaultTrainer",
    "default_argument_parser",
    "default_setup",
    "default_writers",
    "launch_from_args",
    "load_config",
]
