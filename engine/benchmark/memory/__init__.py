"""`tools/benchmark.py --task memory`: each rank's memory, measured or predicted."""

from .command import add_arguments as add_arguments
from .command import run as run
