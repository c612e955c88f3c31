"""The `fit` function."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engine import comm
from engine.config import CfgNode
from engine.launcher.api import is_rank
from engine.launcher.rank import CommonResult
from engine.train_loop import HookBase
from engine.utils import InputError, exit_on_bad_input
from engine.utils.explaining import is_explaining, own_command
from engine.utils.random_state import set_random_state

from ..command_line import launch_from_config
from ..environment import set_up
from .arguments import FitArguments
from .config import complete_config, make_config
from .trained_state import TrainedState
from .trainer import FitTrainer


def fit(
    model: nn.Module,
    train: Any,
    optimizer: Optimizer,
    *,
    epochs: float | None = None,
    iterations: int | None = None,
    loss_fn: Callable[[Any, Any], Any] | None = None,
    scheduler: Any = None,
    val: Any = None,
    metrics: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    hooks: Iterable[HookBase] = (),
    output_dir: str | os.PathLike[str] = "output",
    num_gpus: int = 1,
    resume: bool = False,
    options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Train `model` on one or more ranks, with checkpoints, evaluation and a progress bar.

    It starts its own ranks, or joins those of `launch`, torchrun or SLURM. Afterwards `model` holds
    the whole trained weights. A failure raises `SystemExit` once it has been reported.

    Args:
        model: returns its loss for a batch, unless there is a `loss_fn`.
        train: a `DataLoader`, any other iterable of batches, or a data set. The batches of a loader
            that is not split over the ranks are dealt to them in turn.
        optimizer: an optimizer of the model's parameters.
        epochs, iterations: the length of the run. Give one of them.
        loss_fn: computes the loss from the output and the target of an `(input, target)` batch.
        scheduler: a torch scheduler, stepped after each update. By default the rate is constant.
        val: held-out data, like `train`. It is evaluated at the end, and after each of `epochs`.
        metrics: by name, a `function(output, target)` that returns a batch's mean, or a
            torchmetrics object.
        batch_size: each rank's, for data sets.
        hooks: run beside those of `DefaultTrainer`.
        output_dir: the run folder.
        num_gpus: the GPUs to use, or -1 for all; without GPUs, the CPU ranks to start.
        resume: continue from the newest checkpoint in `output_dir`, if there is one.
        options: config overrides, such as `{"PARALLEL.STRATEGY": "fsdp"}`.

    Returns:
        `{"val": {"loss": ..., name: ...}}`, or an empty dict without `val`.
    """
    with exit_on_bad_input():
        cfg = make_config(options or {}, output_dir, epochs, iterations, num_gpus)
        given = FitArguments(
            *(model, train, optimizer, loss_fn, scheduler, val, metrics or {}),
            *(batch_size, list(hooks), resume),
        )
        if is_rank() and num_gpus > comm.get_world_size():
            raise InputError(
                f"fit joins the job that it is called in, which has {comm.get_world_size()} ranks "
                f"and not {num_gpus}. Leave num_gpus out."
            )
    if is_rank():
        outcome = _train(given, cfg, [])
    else:
        args = given, cfg, [] if given.in_notebook else own_command()
        outcome = launch_from_config(cfg, _train, num_gpus, args=args, import_main=False)
    if is_explaining():  # the ranks have exited
        raise SystemExit(0)
    if outcome is None:  # `launch` has said why
        raise SystemExit(f"error: The trained weights are only in the checkpoints in {output_dir}.")
    if outcome.trained:
        with exit_on_bad_input():
            outcome.trained.load_into(given)
    torch.rand(())  # a later call takes another seed from this generator
    return outcome.results


@dataclass
class _Outcome(CommonResult):
    results: dict[str, Any]
    trained: TrainedState | None


def _train(given: FitArguments, cfg: CfgNode, command: list[str]) -> _Outcome:
    """Run on each rank."""
    is_seeded = cfg.SEED >= 0
    cfg = complete_config(cfg, given)
    args = SimpleNamespace(resume=given.resume, own_command=command)
    set_up(cfg, args, default_seed=given.seed)
    if comm.is_main_process() and not is_seeded:
        set_random_state(given.random_state)  # as the caller's own loop would go on
    with ExitStack() as undo:
        undo.callback(given.model.zero_grad)
        trainer = FitTrainer.of(given, undo)(cfg)
        trainer.register_hooks(given.hooks)
        trainer.resume_or_load(args.resume)
        return _Outcome(trainer.train(), TrainedState.of(trainer))
