"""Catalogs, samplers and loaders."""

from .build import build_test_loader, build_train_loader, load_dataset
from .catalog import DatasetCatalog, MetadataCatalog
from .counter_random import CounterRandom
from .datasets import DatasetFromList
from .loaders import TrainLoader as TrainLoader
from .reuse import once_per_trainer
from .samplers import (
    AspectRatioSampler,
    InferenceSampler,
    RepeatFactorTrainingSampler,
    StreamSampler,
    TrainingSampler,
)
from .summaries import is_shard, record_summary

__all__ = [
    "AspectRatioSampler",
    "CounterRandom",
    "DatasetCatalog",
    "DatasetFromList",
    "InferenceSampler",
    "MetadataCatalog",
    "RepeatFactorTrainingSampler",
    "StreamSampler",
    "TrainingSampler",
    "build_test_loader",
    "build_train_loader",
    "is_shard",
    "load_dataset",
    "once_per_trainer",
    "record_summary",
]
