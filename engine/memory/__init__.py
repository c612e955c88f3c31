"""Where the memory goes."""

from .tracker import MemoryTracker
from .usage import MemoryUsage

__all__ = ["MemoryTracker", "MemoryUsage"]
