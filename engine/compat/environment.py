"""`default_setup` for YAML and lazy configs, and Hookline's keys among their overrides."""

import functools
import os
import tempfile
from logging import Logger
from typing import Any

from detectron2.config import CfgNode, LazyConfig, get_cfg
from detectron2.utils.collect_env import collect_env_info
from omegaconf import OmegaConf

import engine
from engine import comm, utils

from .job import job

# Where a YAML config and a lazy one keep each of Hookline's keys that they have too.
_SHARED_KEYS = {
    "OUTPUT_DIR": ("OUTPUT_DIR", "output_dir", "train.output_dir"),
    "SEED": ("SEED", "train.seed"),
    "CUDNN_BENCHMARK": ("CUDNN_BENCHMARK", "train.cudnn_benchmark"),
    "FLOAT32_PRECISION": ("FLOAT32_PRECISION", "train.float32_precision"),
    "MODEL.DEVICE": ("MODEL.DEVICE", "train.device"),
    "MODEL.WEIGHTS": ("MODEL.WEIGHTS", "train.init_checkpoint"),
}
_merge_from_list, _apply_overrides = CfgNode.merge_from_list, LazyConfig.apply_overrides


def intercept_overrides() -> None:
    """Take Hookline's keys out of the overrides that a script applies to its config."""

    def merge_from_list(cfg: Any, cfg_list: Any) -> None:
        _merge_from_list(cfg, job.settings.take(cfg_list, cfg, get_cfg()))

    def apply_overrides(cfg: Any, overrides: Any) -> Any:
        return _apply_overrides(cfg, job.settings.take(overrides, cfg, get_cfg()))

    CfgNode.merge_from_list = merge_from_list
    LazyConfig.apply_overrides = staticmethod(apply_overrides)


def setup_logger(output: Any = None, distributed_rank: int = 0, **options: Any) -> Logger:
    """Hookline's, which leaves an earlier run's log alone, with Detectron2's default name."""
    if options.setdefault("name", "detectron2") == "detectron2":
        options["abbrev_name"] = options.get("abbrev_name") or "d2"
    return utils.setup_logger(output, distributed_rank, **options)


def default_setup(cfg: Any, args: Any) -> None:
    """Run Hookline's `default_setup`, and save `cfg` in the form that Detectron2 reads."""
    job.evaluates_only = getattr(args, "eval_only", False)
    ours = job.settings.apply(
        *("IMPORTS", "DETERMINISTIC", "FLOAT32_PRECISION"),
        *("NUM_THREADS", "KEEP_FREED_MEMORY", "WATCHDOG"),
    )
    ours.OUTPUT_DIR = ""
    for key, names in _SHARED_KEYS.items():
        found = [value for name in names if (value := _select(cfg, name)) is not None]
        ours.merge_from_list([key, found[0]] if found and found[0] != "" else [])
    ours.CUDNN_BENCHMARK &= not job.evaluates_only  # timing the algorithms would not pay
    if "KEEP_FREED_MEMORY" not in job.settings.given:
        ours.KEEP_FREED_MEMORY = ours.MODEL.DEVICE == "cpu"
    given = ours.OUTPUT_DIR
    # It is saved when training starts, by which time a script may have put its model into `cfg`.
    engine.default_setup(ours, args, own_config=functools.partial(_dump, _copy(cfg)))
    if given != ours.OUTPUT_DIR:  # --explain replays the run in another folder
        _set_output_dir(cfg, ours.OUTPUT_DIR)
    folder, rank = ours.OUTPUT_DIR, comm.get_rank()
    if folder and "://" not in folder:
        os.makedirs(folder, exist_ok=True)  # on every machine, for the script's own files
    setup_logger(folder, rank, name="fvcore")
    logger = setup_logger(folder, rank)
    with utils.preserved_random_state():
        logger.info("The environment:\n%s", collect_env_info())
    logger.info("The arguments: %s", args)


def _select(cfg: Any, key: str) -> Any:
    if not isinstance(cfg, CfgNode):
        return OmegaConf.select(cfg, key, default=None)
    for name in key.split("."):
        cfg = cfg.get(name) if isinstance(cfg, CfgNode) else None
    return cfg


def _set_output_dir(cfg: Any, value: str) -> None:
    name = next(name for name in _SHARED_KEYS["OUTPUT_DIR"] if _select(cfg, name) is not None)
    if isinstance(cfg, CfgNode):
        cfg[name] = value  # this works on a frozen one too
    else:
        OmegaConf.update(cfg, name, value)


def _copy(cfg: Any) -> Any:
    if isinstance(cfg, CfgNode):
        return cfg.clone()
    return OmegaConf.create(OmegaConf.to_container(cfg), flags={"allow_objects": True})


def _dump(cfg: Any, ours: Any) -> str:
    """Return the text of `cfg`, with the seed that was chosen and the weights' present path."""
    if isinstance(cfg, CfgNode):
        cfg.defrost()
        cfg.SEED = ours.SEED
        if _select(cfg, "MODEL.WEIGHTS"):
            cfg.MODEL.WEIGHTS = ours.MODEL.WEIGHTS
        return cfg.dump()
    if "train" in cfg:
        cfg.train.seed = ours.SEED
        if _select(cfg, "train.init_checkpoint"):
            cfg.train.init_checkpoint = ours.MODEL.WEIGHTS
    with tempfile.TemporaryDirectory() as folder:
        LazyConfig.save(cfg, path := os.path.join(folder, "config.yaml"))
        if os.path.exists(pickled := f"{path}.pkl"):  # for a config that YAML cannot hold
            target = os.path.join(ours.OUTPUT_DIR, os.path.basename(pickled))
            utils.PathManager.copy_from_local(pickled, target, overwrite=True)
        return utils.read_text(path)
