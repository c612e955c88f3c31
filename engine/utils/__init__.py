"""Utilities for files, logging, random state, tensors and errors."""

from .errors import InputError, did_you_mean, exit_on_bad_input, import_extra
from .file_io import PathManager, atomic_write, read_text
from .logger import setup_logger
from .progress import report_progress
from .random_state import preserved_random_state, seed_all_rng
from .registry import Registry as Registry
from .shared_memory import shared_memory
from .tensors import map_tensors, to_device

__all__ = [
    "InputError",
    "PathManager",
    "atomic_write",
    "did_you_mean",
    "exit_on_bad_input",
    "import_extra",
    "map_tensors",
    "preserved_random_state",
    "read_text",
    "report_progress",
    "seed_all_rng",
    "setup_logger",
    "shared_memory",
    "to_device",
]
