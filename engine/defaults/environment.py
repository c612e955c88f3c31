"""Setting up a process, before it builds anything."""

import logging
import os
import platform
from typing import Any

import torch

from engine import comm
from engine.checkpoint.sources import has_checkpoint
from engine.config import CfgNode, import_user_modules
from engine.config.node import thawed
from engine.launcher.watchdog import set_timeouts
from engine.memory.malloc import keep_freed_memory
from engine.recovery.explain.replay_run import ReplayRun
from engine.run import Run
from engine.run.config_files import OwnConfig
from engine.utils import InputError, seed_all_rng, setup_logger
from engine.utils.current_run import set_current_run
from engine.utils.devices import select_device
from engine.utils.explaining import is_explaining
from engine.utils.logger import drop_log_files
from engine.utils.machines import world_sizes
from engine.utils.random_state import new_seed

from .rank_agreement import check_configs

logger = logging.getLogger(__name__)


def default_setup(cfg: CfgNode, args: Any, *, own_config: OwnConfig | None = None) -> None:
    """Set up logging, the run folder, `IMPORTS`, the seeds and torch's switches.

    Values chosen at launch are written into `cfg`, even if it is frozen, so that `config.yaml`
    repeats the job: a negative `SEED` becomes the chosen one. If the job is a restart,
    `args.resume` is set. With `--explain`, `OUTPUT_DIR` becomes a temporary folder.

    Args:
        args: those of `default_argument_parser`, or None.
        own_config: for a job with a config of another kind. Given `cfg`, it returns the text of
            `config.yaml`. What `cfg` changes from the defaults is then saved as `hookline.yaml`.
    """
    set_up(cfg, args, new_seed(), own_config)


def set_up(cfg: CfgNode, args: Any, default_seed: int, own_config: OwnConfig | None = None) -> None:
    """Do `default_setup`. A new run without a `SEED` gets rank 0's `default_seed`."""
    rank, training = comm.get_rank(), not getattr(args, "eval_only", False)
    drop_log_files()  # those of an earlier run in this process
    setup_logger(distributed_rank=rank)
    select_device(cfg.MODEL.DEVICE)
    set_timeouts(usual=cfg.WATCHDOG.TIMEOUT, scoring=cfg.WATCHDOG.SCORING_TIMEOUT)
    import_user_modules(cfg.IMPORTS)
    check_configs(cfg)

    if is_explaining():
        _open_run(ReplayRun(cfg, args, own_config), cfg, args, default_seed, own_config)
    elif training and cfg.OUTPUT_DIR:
        _open_run(Run.at(cfg.OUTPUT_DIR), cfg, args, default_seed, own_config)
    else:
        _fill_in_launch_values(cfg, {}, default_seed)
        setup_logger(cfg.OUTPUT_DIR, rank)

    seed_all_rng((cfg.SEED + rank) % 2**63)
    apply_torch_switches(cfg)
    if cfg.KEEP_FREED_MEMORY:
        keep_freed_memory()
    logger.info(
        "Rank %d of %d on %s; Python %s, torch %s; seed %d; run folder %s",
        *(rank, comm.get_world_size(), _describe_device(cfg)),
        *(platform.python_version(), torch.__version__, cfg.SEED, cfg.OUTPUT_DIR),
    )


def _open_run(
    run: Run, cfg: CfgNode, args: Any, default_seed: int, own_config: OwnConfig | None
) -> None:
    run.own_config = own_config
    run.command = getattr(args, "own_command", [])
    run.has_explain_flag = hasattr(args, "explain_iteration")
    resume = run.should_resume(getattr(args, "resume", False))
    if hasattr(args, "resume"):
        args.resume = resume
    # These keep the run's seed even before its first checkpoint.
    repeats = run.should_resume(False) or is_explaining()
    continues = repeats or (resume and comm.broadcast(has_checkpoint(cfg.OUTPUT_DIR)))
    _fill_in_launch_values(cfg, run.saved_config() if continues else {}, default_seed)
    run.open(cfg, resume)
    set_current_run(run)
    setup_logger(cfg.OUTPUT_DIR, comm.get_rank())


def _fill_in_launch_values(cfg: CfgNode, first_launch: dict[str, Any], default_seed: int) -> None:
    """Choose the seed and the scaling, or take them from the run's first launch."""
    seed = first_launch.get("SEED", -1)
    if seed >= 0 and cfg.SEED >= 0 and seed != cfg.SEED:
        raise InputError(
            f"SEED is {cfg.SEED}, but the run to resume has {seed}, and its random state is "
            "restored. Leave SEED as it was, or start a new run."
        )
    with thawed(cfg):
        if cfg.SEED < 0:
            cfg.SEED = seed if seed >= 0 else comm.broadcast(default_seed)
        if cfg.SOLVER.REFERENCE_WORLD_SIZE and not cfg.SOLVER.SCALE_TO_WORLD_SIZE:
            first_size = first_launch.get("SOLVER", {}).get("SCALE_TO_WORLD_SIZE")
            cfg.SOLVER.SCALE_TO_WORLD_SIZE = first_size or max(world_sizes())


def apply_torch_switches(cfg: CfgNode) -> None:
    """Set torch's process-wide options from `cfg`."""
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK and not cfg.DETERMINISTIC
    if cfg.NUM_THREADS:
        torch.set_num_threads(cfg.NUM_THREADS)
    if cfg.DETERMINISTIC:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS's condition for it
        torch.use_deterministic_algorithms(True)
    if cfg.FLOAT32_PRECISION:
        torch.set_float32_matmul_precision(cfg.FLOAT32_PRECISION)
        torch.backends.cudnn.allow_tf32 = cfg.FLOAT32_PRECISION != "highest"


def _describe_device(cfg: CfgNode) -> str:
    device = torch.device(cfg.MODEL.DEVICE)
    if device.type == "cuda":
        return f"cuda:{torch.cuda.current_device()} ({torch.cuda.get_device_name(device)})"
    return f"{device} ({torch.get_num_threads()} threads)"
