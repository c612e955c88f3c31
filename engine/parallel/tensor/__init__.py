"""Tensor parallelism. This package is slow to import, so the engine loads it on use."""

from .styles import FusedColwiseParallel

__all__ = ["FusedColwiseParallel"]
