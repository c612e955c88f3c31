"""Building a trainer and its parts from a config."""

from .build import default_writers as default_writers
from .command_line import default_argument_parser as default_argument_parser
from .command_line import launch_from_args as launch_from_args
from .command_line import load_config as load_config
from .environment import default_setup as default_setup
from .fitting import fit as fit
from .trainer import DefaultTrainer as DefaultTrainer
