"""Builds the hooks, writers and evaluators that a config describes."""

import functools
import importlib.util
import os
from typing import Any

from engine import comm, hooks
from engine.config import CfgNode
from engine.data import DatasetCatalog, MetadataCatalog
from engine.evaluation import EVALUATOR_REGISTRY, DatasetEvaluator
from engine.events import CommonMetricPrinter, EventWriter, JSONWriter, TensorboardXWriter
from engine.hooks import HOOK_REGISTRY
from engine.hooks.memory import OutOfMemoryReport
from engine.hooks.summary import ModelSummary
from engine.hooks.timing import RunStatistics
from engine.solver.build import with_length
from engine.train_loop import HookBase
from engine.utils import InputError
from engine.utils.file_io import is_remote


def default_writers(output_dir: str, max_iter: int | None = None) -> list[EventWriter]:
    """Return the writers for the console, `metrics.json` and TensorBoard.

    TensorBoard is included only if it is installed and `output_dir` is local.
    """
    writers: list[EventWriter] = [CommonMetricPrinter(max_iter)]
    if output_dir:
        writers.append(JSONWriter(os.path.join(output_dir, "metrics.json")))
        if importlib.util.find_spec("tensorboard") and not is_remote(output_dir):
            writers.append(TensorboardXWriter(output_dir))
    return writers


def default_hooks(trainer: Any) -> list[HookBase]:
    """Build the hooks of a `DefaultTrainer`. The `PeriodicWriter` is the last."""
    cfg, solver = trainer.cfg, trainer.cfg.SOLVER
    scheduling = functools.partial(hooks.LRScheduler, metric=solver.PLATEAU_METRIC)
    built: list[HookBase] = [hooks.IterationTimer(), scheduling()]
    for objective in trainer.objectives[1:]:
        scheduler = trainer.build_lr_scheduler(cfg, objective.optimizer)
        built.append(scheduling(objective.optimizer, scheduler, name=f"lr/{objective.name}"))
    if cfg.TEST.PRECISE_BN.ENABLED:
        loader, batches = trainer.build_loader_for(cfg, trainer.model), cfg.TEST.PRECISE_BN.NUM_ITER
        built.append(hooks.PreciseBN(_eval_period(cfg), trainer.model, loader, batches))
    if trainer.evaluates:
        built.append(hooks.EvalHook(_eval_period(cfg), lambda: trainer.test(cfg, trainer.model)))
    built += configured_hooks(cfg, trainer.model, trainer.checkpointer)
    period = _period(solver.CHECKPOINT_PERIOD, solver.CHECKPOINT_EPOCHS)
    built += [
        hooks.PeriodicCheckpointer(trainer.checkpointer, period, None, solver.MAX_TO_KEEP or None),
        OutOfMemoryReport(),
        ModelSummary(count_flops=not cfg.MODEL.COMPILE.ENABLED and len(trainer.objectives) == 1),
    ]
    if comm.is_main_process():
        built.append(RunStatistics(solver.IMS_PER_BATCH, cfg.LOG_PERIOD))
        built.append(hooks.PeriodicWriter(trainer.build_writers(), cfg.LOG_PERIOD))
    return built


def change_length(trainer: Any, iterations: int) -> None:
    """Give a `DefaultTrainer` that has not trained yet another length, with its schedules."""
    trainer.cfg = cfg = with_length(trainer.cfg, iterations)
    trainer.max_iter = iterations
    for hook in trainer.hooks:
        if isinstance(hook, hooks.PeriodicWriter):
            hook.set_length(iterations)
    others = [objective.optimizer for objective in trainer.objectives[1:]]
    scheduling = [hook for hook in trainer.hooks if isinstance(hook, hooks.LRScheduler)]
    pairs = [(hook.optimizer, hook.scheduler) for hook in scheduling if hook.optimizer in others]
    for optimizer, scheduler in [(trainer.optimizer, trainer.scheduler), *pairs]:
        for group in optimizer.param_groups:
            group["lr"] = group.get("initial_lr", group["lr"])
        rebuilt = trainer.build_lr_scheduler(cfg, optimizer)
        if rebuilt is not None and type(rebuilt) is type(scheduler):
            vars(scheduler).update(vars(rebuilt))  # in place, since hooks hold it


def configured_hooks(cfg: CfgNode, model: Any, checkpointer: Any) -> list[HookBase]:
    """Build the hooks in `HOOKS`. The required arguments named below are filled in."""
    defaults = {
        "cfg": cfg,
        "model": model,
        "checkpointer": checkpointer,
        "output_dir": cfg.OUTPUT_DIR,
        "eval_period": _eval_period(cfg),
    }
    return [HOOK_REGISTRY.build(entry, **defaults) for entry in cfg.HOOKS]


def catalog_evaluator(dataset_name: str, output_dir: str) -> DatasetEvaluator:
    """Build the evaluator that the data set's metadata names as its `evaluator_type`."""
    DatasetCatalog.resolve(dataset_name)
    kind = MetadataCatalog.get(dataset_name).get("evaluator_type")
    if kind is None:
        raise InputError(
            f"There is no evaluator for {dataset_name!r} of DATASETS.TEST. Set MetadataCatalog.get("
            f"{dataset_name!r}).evaluator_type to a name in EVALUATOR_REGISTRY, or override "
            "DefaultTrainer.build_evaluator."
        )
    return EVALUATOR_REGISTRY.get(kind)(dataset_name, output_dir)


def _eval_period(cfg: CfgNode) -> int | str:
    return _period(cfg.TEST.EVAL_PERIOD, cfg.TEST.EVAL_EPOCHS)


def _period(iterations: int, epochs: int) -> int | str:
    return f"{epochs} epochs" if epochs else iterations
