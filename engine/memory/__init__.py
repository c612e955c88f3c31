"""Tracks tensor memory by category."""

from .tracker import MemoryTracker
from .usage import MemoryUsage

__all__ = ["MemoryTracker", "MemoryUsage"]
