"""`tools/benchmark.py --task memory`: each rank's memory, measured or predicted."""

from .command import add_arguments, run  # noqa: F401
