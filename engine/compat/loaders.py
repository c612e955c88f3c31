"""Feeds what Detectron2's loader builders are given into Hookline's resumable stream."""

import logging
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from detectron2.data import DatasetFromList, MapDataset, samplers
from detectron2.data.build import build_batch_data_loader as their_builder

from engine import comm
from engine.data import (
    AspectRatioSampler,
    RepeatFactorTrainingSampler,
    StreamSampler,
    TrainingSampler,
    build_train_loader,
)
from engine.utils import InputError

from .job import job

logger = logging.getLogger(__name__)

_MAX_TRIES = 1000
# The stream has no last batch, keeps its workers, and seeds each sample itself.
_IRRELEVANT = {"drop_last", "persistent_workers", "pin_memory", "seed"}


def build_batch_data_loader(
    dataset: Any, sampler: Any, total_batch_size: int, **options: Any
) -> Any:
    """Return Hookline's loader or, if it cannot give the same samples, Detectron2's."""
    cfg = job.settings.cfg.clone()
    job.micro_batches = steps = cfg.SOLVER.ACCUMULATE_STEPS
    if size := options.pop("single_gpu_batch_size", None):
        total_batch_size = size * comm.get_world_size()
    if total_batch_size % (shares := steps * comm.get_world_size()):
        raise InputError(
            f"The batch of {total_batch_size} images does not divide into {shares} micro-batches, "
            "one for each rank and accumulation step."
        )
    known = {*_IRRELEVANT, "aspect_ratio_grouping", "num_workers", "collate_fn", "prefetch_factor"}
    stream = None if job.keep_loader or options.keys() - known else _as_stream(sampler)
    if stream is None:
        logger.info("Detectron2's own loader is used, which has no position to resume from.")
        job.streams.add_other()
        return their_builder(dataset, sampler, total_batch_size // steps, **options)

    mapper = None
    if type(dataset) is MapDataset:
        dataset, mapper = dataset._dataset, _Retrying(dataset._dataset, dataset._map_func)
    if options.get("aspect_ratio_grouping") and (is_wide := _is_wide(dataset)) is not None:
        stream = AspectRatioSampler(stream, is_wide, total_batch_size)
    job.settings.apply("DATALOADER.PREFETCH_FACTOR")
    if "DATALOADER.PREFETCH_FACTOR" not in job.settings.given and options.get("prefetch_factor"):
        cfg.DATALOADER.PREFETCH_FACTOR = options["prefetch_factor"]
    cfg.SOLVER.IMS_PER_BATCH = total_batch_size
    cfg.DATALOADER.NUM_WORKERS = options.get("num_workers", 0)
    collate = options.get("collate_fn") or list
    loader = build_train_loader(
        cfg, dataset=dataset, mapper=mapper, sampler=stream, collate_fn=collate
    )
    job.streams.add(loader)
    return loader


def _as_stream(sampler: Any) -> StreamSampler | None:
    """A subclass may draw in any way, so only Detectron2's own classes are converted."""
    if type(sampler) is samplers.TrainingSampler:
        return TrainingSampler(sampler._size, sampler._shuffle, sampler._seed)
    if type(sampler) is samplers.RepeatFactorTrainingSampler:
        factors = sampler._int_part + sampler._frac_part
    elif type(sampler) is samplers.RandomSubsetTrainingSampler:
        factors = sampler._indexes_subset.bincount(minlength=sampler._size)
    else:
        return None
    return RepeatFactorTrainingSampler(factors, shuffle=sampler._shuffle, seed=sampler._seed)


def _is_wide(dataset: Any) -> torch.Tensor | None:
    """Another kind of data set may read an image for each sample, so only lists are looked at."""
    if isinstance(dataset, list | DatasetFromList):
        records = (dataset[index] for index in range(len(dataset)))
        try:
            return torch.tensor([record["width"] > record["height"] for record in records])
        except (KeyError, TypeError):
            pass
    logger.warning(
        "Images are not grouped by aspect ratio, since the data set is not a list of dicts with "
        "width and height. Batches may need more padding; --keep-loader groups them."
    )
    return None


@dataclass
class _Retrying:
    """Maps a sample. Where the mapper rejects it with None, the position's seed picks another."""

    dataset: Any
    mapper: Callable[[Any], Any]

    def __call__(self, sample: Any) -> Any:
        for _ in range(_MAX_TRIES):
            if (mapped := self.mapper(sample)) is not None:
                return mapped
            sample = self.dataset[random.randrange(len(self.dataset))]
        raise InputError(f"The mapper returned None for {_MAX_TRIES} samples in a row.")
