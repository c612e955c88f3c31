"""Saving and loading."""

from fvcore.common.checkpoint import Checkpointer

from .checkpointer import DetectionCheckpointer, SaveOptions
from .periodic import PeriodicCheckpointer
from .sources import read_metadata

__all__ = [
    "Checkpointer",
    "DetectionCheckpointer",
    "PeriodicCheckpointer",
    "SaveOptions",
    "read_metadata",
]
