"""Detection loaders, whose batches are lists of dicts."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset

from engine.config import CfgNode, get_cfg
from engine.data import (
    AspectRatioSampler,
    InferenceSampler,
    RepeatFactorTrainingSampler,
    StreamSampler,
    TrainingSampler,
    build_test_loader,
    build_train_loader,
)
from engine.utils import InputError

from .mapper import DetectionMapper
from .records import PackedRecords, evaluation_records, training_records, wants_masks


def build_detection_train_loader(
    cfg: Any = None,
    mapper: Callable[[Any], Any] | None = None,
    *,
    dataset: Any = None,
    sampler: Any = None,
    total_batch_size: int | None = None,
    aspect_ratio_grouping: bool | None = None,
    num_workers: int | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    prefetch_factor: int | None = None,
    persistent_workers: bool = True,
    pin_memory: bool = True,
) -> Any:
    """Build this rank's endless, resumable loader of micro-batches. All ranks must call this.

    Arguments that are not None override the config. As in Detectron2, the first argument may be
    a list of data set dicts instead of a config.

    Args:
        mapper: from a data set dict to a model's input. The default reads, resizes and flips the
            image, and returns the dict with `image` and with torchvision's `target`.
        persistent_workers, pin_memory: ignored; the loader enables both where they help.
    """
    settings = {
        "SOLVER.IMS_PER_BATCH": total_batch_size,
        "DATALOADER.ASPECT_RATIO_GROUPING": aspect_ratio_grouping,
        "DATALOADER.NUM_WORKERS": num_workers,
        "DATALOADER.PREFETCH_FACTOR": prefetch_factor,
    }
    cfg, dataset = _configured(cfg, dataset, settings)
    dataset = training_records(cfg) if dataset is None else dataset
    if sampler is None and not isinstance(dataset, IterableDataset):
        sampler = _build_sampler(cfg, dataset)
    if cfg.DATALOADER.ASPECT_RATIO_GROUPING and isinstance(sampler, StreamSampler):
        sampler = AspectRatioSampler(sampler, _is_wide(dataset), cfg.SOLVER.IMS_PER_BATCH)
    mapper = mapper or DetectionMapper.from_config(cfg, training=True, with_masks=wants_masks(cfg))
    return build_train_loader(
        cfg, dataset=dataset, mapper=mapper, sampler=sampler, collate_fn=collate_fn or list
    )


def build_detection_test_loader(
    cfg: Any = None,
    dataset_name: str | Sequence[str] = (),
    mapper: Callable[[Any], Any] | None = None,
    *,
    dataset: Any = None,
    sampler: InferenceSampler | None = None,
    batch_size: int | None = None,
    num_workers: int | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
) -> Any:
    """Build a loader for this rank's share of a data set. Arguments are as for training.

    A batch has `TEST.IMS_PER_BATCH` images, or one by default, because padding an image to the
    size of others changes the detections.
    """
    if sampler is not None and not isinstance(sampler, InferenceSampler):
        raise InputError(f"Evaluation takes an InferenceSampler, not a {type(sampler).__name__}.")
    settings = {"TEST.IMS_PER_BATCH": batch_size, "DATALOADER.NUM_WORKERS": num_workers}
    cfg, dataset = _configured(cfg, dataset, settings)
    cfg.TEST.IMS_PER_BATCH = cfg.TEST.IMS_PER_BATCH or 1
    if dataset is None:
        names = [dataset_name] if isinstance(dataset_name, str) else dataset_name
        dataset = evaluation_records(cfg, names)
    mapper = mapper or DetectionMapper.from_config(cfg, training=False, with_masks=wants_masks(cfg))
    return build_test_loader(cfg, dataset=dataset, mapper=mapper, collate_fn=collate_fn or list)


def _configured(first: Any, dataset: Any, settings: dict[str, Any]) -> tuple[CfgNode, Any]:
    """A copy of the config with the `settings` that are not None, and the data set if given."""
    if isinstance(first, CfgNode):
        cfg = first.clone()
        cfg.defrost()
    else:
        cfg, dataset = get_cfg(), dataset if first is None else first
    given = [(key, value) for key, value in settings.items() if value is not None]
    cfg.merge_from_list([item for pair in given for item in pair])
    return cfg, dataset


def _build_sampler(cfg: CfgNode, dataset: Any) -> StreamSampler:
    seed = cfg.SEED if cfg.SEED >= 0 else None
    options = cfg.DATALOADER
    if options.SAMPLER_TRAIN == "TrainingSampler":
        return TrainingSampler(len(dataset), seed=seed)
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
        dataset, options.REPEAT_THRESHOLD, options.REPEAT_SQRT
    )
    return RepeatFactorTrainingSampler(factors, seed=seed)


def _is_wide(dataset: Any) -> torch.Tensor:
    if isinstance(dataset, PackedRecords):
        return torch.frombuffer(dataset.is_wide, dtype=torch.bool)
    records = (dataset[index] for index in range(len(dataset)))
    return torch.tensor([record.get("width", 0) > record.get("height", 0) for record in records])
