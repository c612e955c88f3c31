"""Which of Detectron2's classes and functions are replaced, and with what.

Its `DefaultTrainer` stays, with every method that projects override or copy. Only its base class
and the parts that it builds change.
"""

import sys
from collections.abc import Callable
from typing import Any

import detectron2.checkpoint as their_checkpoint
import detectron2.data.build as their_loaders
import detectron2.engine as their_engine
import detectron2.evaluation as their_evaluation
import detectron2.utils.comm as their_comm
import detectron2.utils.events as their_events
import detectron2.utils.logger as their_logger
from detectron2.utils.file_io import PathManager

import engine
from engine import comm, events

from . import checkpoint, environment, evaluation, hooks, loaders, trainers, writers


def replace_names(launch: Callable[..., None]) -> None:
    """Put the replacements into all of Detectron2's modules. Call this once, before the script."""
    by_module: dict[Any, list[Any]] = {
        their_engine: [
            *(launch, engine.default_argument_parser, environment.default_setup),
            *(trainers.TrainerBase, trainers.SimpleTrainer, trainers.AMPTrainer),
            *(trainers.create_ddp_model, engine.HookBase, hooks.IterationTimer),
            *(hooks.LRScheduler, hooks.PreciseBN, hooks.EvalHook, hooks.BestCheckpointer),
            *(hooks.PeriodicCheckpointer, hooks.PeriodicWriter),
        ],
        their_checkpoint: [checkpoint.DetectionCheckpointer, checkpoint.PeriodicCheckpointer],
        their_loaders: [loaders.build_batch_data_loader],
        their_evaluation: [evaluation.inference_on_dataset],
        their_comm: [comm.synchronize, comm.all_gather, comm.gather],
        their_logger: [environment.setup_logger],
        their_events: [
            *(events.EventStorage, events.get_event_storage, events.has_event_storage),
            *(events.EventWriter, events.JSONWriter, events.TensorboardXWriter),
            writers.CommonMetricPrinter,
        ],
    }
    replacements = {}
    for module, new_ones in by_module.items():
        for new in new_ones:
            old = vars(module).setdefault(new.__name__, new)  # release 0.6 lacks some
            replacements[id(old)] = new
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "detectron2":
            _replace_in(module, replacements)
    environment.intercept_overrides()
    PathManager.set_logging(False)  # iopath 0.1.9's telemetry fails, with a traceback


def _replace_in(module: Any, replacements: dict[int, Any]) -> None:
    for name, value in list(vars(module).items()):
        if isinstance(value, type) and value.__module__ == module.__name__:
            _replace_bases(value, replacements)
        if id(value) in replacements:
            setattr(module, name, replacements[id(value)])


def _replace_bases(kind: type, replacements: dict[int, Any]) -> None:
    if id(kind) not in replacements and any(id(base) in replacements for base in kind.__bases__):
        kind.__bases__ = tuple(replacements.get(id(base), base) for base in kind.__bases__)
