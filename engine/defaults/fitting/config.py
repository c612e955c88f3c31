"""The config of a `fit` call."""

import os
from collections.abc import Mapping
from typing import Any

from engine import comm
from engine.config import CfgNode, flatten, get_cfg
from engine.config.schema import best_device
from engine.utils import InputError

from .arguments import FitArguments

# The keys that describe what `fit` is given ready-made, by the argument that replaces them.
_REPLACED = {
    "model": "MODEL.META_ARCHITECTURE MODEL.ARGS",
    "train": "DATASETS.TRAIN TEST.PRECISE_BN",
    "val": "DATASETS.TEST",
    "batch_size": "SOLVER.IMS_PER_BATCH SOLVER.REFERENCE_WORLD_SIZE",
    "optimizer": "SOLVER.OPTIMIZER SOLVER.BASE_LR SOLVER.MOMENTUM SOLVER.NESTEROV "
    "SOLVER.WEIGHT_DECAY SOLVER.BIAS_LR_FACTOR SOLVER.PARAM_GROUPS",
    "scheduler": "SOLVER.LR_SCHEDULER_NAME SOLVER.STEPS SOLVER.GAMMA SOLVER.NUM_DECAYS "
    "SOLVER.WARMUP_ SOLVER.RESCALE_INTERVAL",
    "epochs": "SOLVER.MAX_EPOCHS",
    "iterations": "SOLVER.MAX_ITER",
}


def make_config(
    options: Mapping[str, Any],
    output_dir: str | os.PathLike[str],
    epochs: float | None,
    iterations: int | None,
    num_gpus: int,
) -> CfgNode:
    """Return the default config with `fit`'s arguments and `options` in it."""
    if (epochs is None) == (iterations is None):
        raise InputError("fit needs the length of the run. Give either epochs or iterations.")
    if not isinstance(options, Mapping):
        raise InputError('fit\'s options must be a dict, such as {"PARALLEL.STRATEGY": "fsdp"}.')
    for key in flatten(options):
        for argument, prefixes in _REPLACED.items():
            if key.startswith(tuple(prefixes.split())):
                raise InputError(f"{key} has no effect in fit, which goes by its {argument}.")
    cfg = get_cfg()
    cfg.MODEL.DEVICE = best_device(max(num_gpus, 1))
    cfg.OUTPUT_DIR = os.path.expanduser(output_dir)
    if epochs:
        cfg.SOLVER.MAX_EPOCHS = epochs
        cfg.TEST.EVAL_EPOCHS = 0 if "TEST.EVAL_PERIOD" in flatten(options) else 1
    else:
        cfg.SOLVER.MAX_ITER = iterations or 0
    cfg.merge_from_list([item for pair in options.items() for item in pair])
    return cfg


def complete_config(cfg: CfgNode, given: FitArguments) -> CfgNode:
    """Return a copy of `cfg` with the batch size of all ranks, which are now known."""
    train = given.train
    if given.is_dataset(train):
        size = given.batch_size
    else:
        size = getattr(getattr(train, "batch_sampler", train), "batch_size", None)
    cfg = cfg.clone()
    size = size if isinstance(size, int) else 1  # `samples_per_second` then counts batches
    sizes = comm.all_gather(size)[:: cfg.PARALLEL.TENSOR.SIZE]
    cfg.SOLVER.IMS_PER_BATCH = sum(sizes) * cfg.SOLVER.ACCUMULATE_STEPS
    cfg.TEST.IMS_PER_BATCH = cfg.TEST.IMS_PER_BATCH or given.batch_size or 0
    cfg.freeze()
    return cfg
