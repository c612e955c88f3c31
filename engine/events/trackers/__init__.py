"""Writers for experiment trackers, whose clients run in a process of their own."""

from .writers import MLflowWriter, WandbWriter

__all__ = ["MLflowWriter", "WandbWriter"]
