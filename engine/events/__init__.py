"""Metric storage and writers."""

from .console import CommonMetricPrinter
from .storage import EventStorage, get_event_storage, has_event_storage
from .tensorboard import TensorboardXWriter
from .trackers.writers import MLflowWriter, WandbWriter
from .writers import WRITER_REGISTRY, EventWriter, JSONWriter

__all__ = [
    "WRITER_REGISTRY",
    "CommonMetricPrinter",
    "EventStorage",
    "EventWriter",
    "JSONWriter",
    "MLflowWriter",
    "TensorboardXWriter",
    "WandbWriter",
    "get_event_storage",
    "has_event_storage",
]
