"""`tools/benchmark.py --task tune`: the fastest settings that fit, by measurement."""

from .command import add_arguments, run  # noqa: F401
