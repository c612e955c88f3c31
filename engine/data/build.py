"""Builds loaders from the `DATASETS` and `DATALOADER` sections of a config."""

import logging
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.data import ChainDataset, ConcatDataset, IterableDataset, Sampler

from engine.config import CfgNode
from engine.config.imports import import_user_modules
from engine.launcher.cores import cores_per_rank
from engine.mesh import current_mesh
from engine.protocols import HasCollate, implements
from engine.utils import InputError, preserved_random_state
from engine.utils.errors import first_few
from engine.utils.machines import world_sizes

from .catalog import DatasetCatalog
from .datasets import DatasetFromList
from .fetching import Fetcher
from .iterable import PlainLoader
from .loaders import EvaluationLoader, TrainLoader
from .readers.state_trial import splits_over_workers
from .readers.stateful_loader import StatefulLoader, has_state
from .samplers import RepeatFactorTrainingSampler, ShardSampler, StreamSampler, TrainingSampler
from .summaries import is_shard

logger = logging.getLogger(__name__)

_MAX_AUTO_WORKERS = 8


def load_dataset(names: str | Sequence[str], *, training: bool | None = None) -> Any:
    """Return the data sets with these names, concatenated into one. See `DatasetCatalog.get`."""
    datasets = []
    for name in [names] if isinstance(names, str) else names:
        # Random samples or a random split must be the same on every rank and in every launch.
        with preserved_random_state(seed=0):
            dataset = DatasetCatalog.get(name, training=training)
        if not isinstance(dataset, IterableDataset) and len(dataset) == 0:
            raise InputError(f"The data set {name!r} has no samples.")
        datasets.append(_as_dataset(dataset))
    if len(datasets) == 1:
        return datasets[0]
    iterable = [isinstance(dataset, IterableDataset) for dataset in datasets]
    if any(iterable) and not all(iterable):
        raise InputError(f"Of {names}, only some are iterable data sets, so they cannot be joined.")
    joined: Any = ChainDataset(datasets) if any(iterable) else ConcatDataset(datasets)
    joined.collate_fn = datasets[0].collate_fn if implements(datasets[0], HasCollate) else None
    return joined


def _as_dataset(dataset: Any) -> Any:
    return DatasetFromList(dataset) if type(dataset) is list else dataset


def build_train_loader(
    cfg: CfgNode,
    *,
    dataset: Any = None,
    mapper: Callable[[Any], Any] | None = None,
    sampler: Sampler[int] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
) -> Any:
    """Build a loader of this rank's micro-batches. An update takes `SOLVER.ACCUMULATE_STEPS`.

    Args:
        dataset: used in place of `DATASETS.TRAIN`. An iterable one must shard itself by rank.
        mapper: applied to each sample.
        sampler: used in place of `DATALOADER.SAMPLER_TRAIN`.
        collate_fn: by default the data set's `collate_fn`, else torch's.
    """
    import_user_modules(cfg.IMPORTS)
    batch_size = micro_batch_size(cfg)
    if dataset is None and not cfg.DATASETS.TRAIN:
        raise InputError("DATASETS.TRAIN is empty. Name a registered data set or a path.")
    fetcher = _fetcher(cfg.DATASETS.TRAIN, dataset, mapper, collate_fn, training=True)
    options = _loader_options(cfg, fetcher, batch_size)
    if sampler is None and not isinstance(fetcher.dataset, IterableDataset):
        sampler = _build_sampler(cfg, fetcher.dataset)
    if isinstance(sampler, StreamSampler):
        sampler = ShardSampler(sampler) if is_shard(fetcher.dataset) else sampler
        return TrainLoader(fetcher, sampler, **options)
    may_repeat = has_state(fetcher.dataset) and options["num_workers"] > 1
    if may_repeat and not splits_over_workers(fetcher.dataset):
        logger.warning("The data set does not split itself over workers, so it gets none.")
        options["num_workers"] = 0
    loader = PlainLoader(fetcher, sampler=sampler, drop_last=True, **options)
    return StatefulLoader(loader) if has_state(fetcher.dataset) else loader


def build_test_loader(
    cfg: CfgNode,
    dataset_name: str = "",
    *,
    dataset: Any = None,
    mapper: Callable[[Any], Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
) -> Any:
    """Build a loader of this rank's share of a data set. See `build_train_loader`."""
    import_user_modules(cfg.IMPORTS)
    fetcher = _fetcher(dataset_name, dataset, mapper, collate_fn, training=False)
    shares = current_mesh().data_size * cfg.SOLVER.ACCUMULATE_STEPS
    batch_size = cfg.TEST.IMS_PER_BATCH or max(cfg.SOLVER.IMS_PER_BATCH // shares, 1)
    options = _loader_options(cfg, fetcher, batch_size)
    if isinstance(fetcher.dataset, IterableDataset):
        # Version 0.1 read one with a state without workers, so it may not split itself over them.
        workers = 0 if has_state(fetcher.dataset) else options["num_workers"]
        return PlainLoader(fetcher, **options | {"num_workers": workers})
    return EvaluationLoader(fetcher, **options)


def use_model_collate(loader: Any, model: object) -> None:
    """Make a Hookline loader use `model.collate_fn`, unless it was given a collate function."""
    fetcher = getattr(loader, "fetcher", None)
    if isinstance(fetcher, Fetcher) and fetcher.collate_fn is None:
        fetcher.collate_fn = model.collate_fn if implements(model, HasCollate) else None


def micro_batch_size(cfg: CfgNode) -> int:
    """Return the number of samples in one forward pass of one rank."""
    total, steps = cfg.SOLVER.IMS_PER_BATCH, cfg.SOLVER.ACCUMULATE_STEPS
    allowed = [size // current_mesh().model_size for size in world_sizes()]
    if unfit := [ranks for ranks in allowed if total % (ranks * steps)]:
        ranks, unit = unfit[-1], math.lcm(*allowed) * steps
        sharers = f"{ranks} ranks" if ranks > 1 else "1 rank"
        sharers += f" with {steps} accumulation steps" if steps > 1 else ""
        nearest = " or ".join(str(n * unit) for n in (total // unit, total // unit + 1) if n)
        if len(allowed) > 1:
            nearest += " after scaling" * bool(cfg.SOLVER.REFERENCE_WORLD_SIZE)
            nearest += (
                f", or raise --min-machines, which allows {first_few(map(str, allowed))} ranks"
            )
        raise InputError(
            f"SOLVER.IMS_PER_BATCH is {total}, which {sharers} cannot share equally. Use {nearest}."
        )
    return total // (current_mesh().data_size * steps)


def _fetcher(names: Any, dataset: Any, mapper: Any, collate_fn: Any, training: bool) -> Fetcher:
    dataset = load_dataset(names, training=training) if dataset is None else _as_dataset(dataset)
    return Fetcher(dataset, mapper, collate_fn)


def _build_sampler(cfg: CfgNode, dataset: Any) -> StreamSampler:
    seed = cfg.SEED if cfg.SEED >= 0 else None
    if cfg.DATALOADER.SAMPLER_TRAIN == "TrainingSampler":
        return TrainingSampler(len(dataset), seed=seed)
    if not (isinstance(dataset[0], dict) and "annotations" in dataset[0]):
        raise InputError(
            "RepeatFactorTrainingSampler needs samples that are dicts with `annotations`. For "
            "other data, pass sampler=RepeatFactorTrainingSampler(factors) to build_train_loader."
        )
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(
        (dataset[index] for index in range(len(dataset))),
        cfg.DATALOADER.REPEAT_THRESHOLD,
        cfg.DATALOADER.REPEAT_SQRT,
    )
    return RepeatFactorTrainingSampler(factors, seed=seed)


def _loader_options(cfg: CfgNode, fetcher: Fetcher, batch_size: int) -> dict[str, Any]:
    device = torch.device(cfg.MODEL.DEVICE).type
    workers = cfg.DATALOADER.NUM_WORKERS
    if workers < 0:
        # On a CPU the model needs every core, and a batched fetch costs less than its transfer.
        useful = device != "cpu" and not fetcher.batched
        useful &= not isinstance(fetcher.dataset, IterableDataset)  # each worker would repeat it
        spare = cores_per_rank() - 1 if useful else 0
        workers = min(max(spare, 0), _MAX_AUTO_WORKERS)
    return {
        "batch_size": batch_size,
        "num_workers": workers,
        "prefetch_factor": cfg.DATALOADER.PREFETCH_FACTOR,
        "pin_memory": device == "cuda",
    }
