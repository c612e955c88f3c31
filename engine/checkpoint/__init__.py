"""Saving and loading."""

from fvcore.common.checkpoint import Checkpointer

from .checkpointer import DetectionCheckpointer
from .periodic import PeriodicCheckpointer
from .sources import read_metadata

__all__ = ["Checkpointer", "DetectionCheckpointer", "PeriodicCheckpointer", "read_metadata"]
