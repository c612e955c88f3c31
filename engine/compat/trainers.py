"""Hookline's trainers, with Detectron2's behaviour where the two differ by design."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn

import engine
from engine.events import get_event_storage
from engine.hooks import PeriodicWriter, Priority
from engine.modeling import compile_model
from engine.parallel import build_strategy, unwrap_model
from engine.recovery import build_recovery
from engine.utils import InputError

from .attributes import NAMES, SeparateAttribute, set_for_project
from .hooks import configured_hooks
from .job import job

_STORED_OPTIONS = {"zero_grad_before_forward", "log_grad_scaler"}
_MODEL_KEYS = ("MODEL.ACTIVATION_CHECKPOINTING", "MODEL.BLOCKS", "MODEL.COMPILE", "PARALLEL.DDP")


class TrainerBase(engine.TrainerBase):
    """Runs the script's hooks in the order of their registration, and adds those of `HOOKS`."""

    shares_inner_trainer = True
    _has_configured_hooks = False
    _registered: Sequence[Any] = ()

    def __init__(self) -> None:
        engine.TrainerBase.__init__(self)
        job.add_trainer(self)

    def register_hooks(self, hooks: Iterable[Any]) -> None:
        hooks = [hook for hook in hooks if hook is not None]
        for hook in hooks:
            hook.priority = Priority.USER
        if not self._has_configured_hooks:
            self._has_configured_hooks = True
            place = len(hooks) - (bool(hooks) and isinstance(hooks[-1], PeriodicWriter))
            model = getattr(self, "model", None)
            hooks[place:place] = configured_hooks(model, job.checkpointer_of(self))
        super().register_hooks(hooks)
        self._registered = list(self._hooks)

    def before_step(self) -> None:
        if self._hooks != self._registered:  # the script has edited the list
            self.register_hooks([])
        job.streams.move()
        super().before_step()

    def after_step(self) -> None:
        job.streams.move()  # a resumed run may begin here
        super().after_step()


for _name in NAMES:
    setattr(TrainerBase, _name, SeparateAttribute(_name))


class SimpleTrainer(engine.SimpleTrainer, TrainerBase):
    """Trains all of the model on the sum of all its losses, and leaves batches on the CPU."""

    moves_batches = False
    # A `run_step` that was copied from Detectron2's later source reads these.
    zero_grad_before_forward = async_write_metrics = log_grad_scaler = False
    _data_loader_iter_obj = None
    concurrent_executor = functools.cached_property(lambda _: ThreadPoolExecutor(1))

    def __init__(
        self, model: nn.Module, data_loader: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        model.train()
        if optimizer is None or isinstance(optimizer, list | tuple | dict):
            self._optimizers_of_project = optimizer  # its own `run_step` uses them
            optimizer = torch.optim.SGD([{"params": []}])
        kwargs.setdefault("recovery", build_recovery(job.settings.apply("RECOVERY")))
        super().__init__(model, data_loader, optimizer, *args, **kwargs)
        vars(self).update({name: kwargs[name] for name in _STORED_OPTIONS & kwargs.keys()})
        self.accumulate_steps = job.micro_batches
        self.objective.loss = functools.partial(_without_total, self.objective.loss)
        self.objective.loss_weight = None

    @property
    def optimizer(self) -> Any:
        return vars(self).get("_optimizers_of_project", self.objectives[0].optimizer)

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        vars(self).pop("_optimizers_of_project", None)
        self.objectives[0].optimizer = optimizer

    def run_step(self) -> Any:
        if "_optimizers_of_project" in vars(self):
            raise InputError("run_step needs one optimizer. For several, or none, override it.")
        if self.accumulate_steps == job.settings.cfg.SOLVER.ACCUMULATE_STEPS:
            job.settings.apply("SOLVER.ACCUMULATE_STEPS")
        result: Any = super().run_step()
        if type(self)._write_metrics is not SimpleTrainer._write_metrics:
            self.storage.losses.discard(self.iter)
            self._write_metrics(result.losses, result.data_time)

    def _write_metrics(
        self, loss_dict: Any, data_time: float, prefix: str = "", iter: int | None = None
    ) -> None:
        super()._write_metrics(loss_dict, data_time, prefix)

    @staticmethod
    def write_metrics(loss_dict: Any, data_time: float, *args: Any, **kwargs: Any) -> None:
        """Takes `cur_iter` before `prefix`, or not at all, as in release 0.6."""
        if "cur_iter" not in kwargs and not (args and isinstance(args[0], int)):
            args = get_event_storage().iter, *args
        engine.SimpleTrainer.write_metrics(loss_dict, data_time, *args, **kwargs)


class AMPTrainer(SimpleTrainer, engine.AMPTrainer):
    """Always has a `grad_scaler`, which is disabled unless the precision is float16."""

    def __init__(
        self, model: nn.Module, data_loader: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        if args and isinstance(args[0], torch.amp.GradScaler | None):  # its place in release 0.6
            kwargs["grad_scaler"], args = args[0], args[1:]
        if name := job.settings.cfg.SOLVER.AMP.DTYPE:
            kwargs["precision"] = getattr(torch, name)
        super().__init__(model, data_loader, optimizer, *args, **kwargs)
        self.grad_scaler = self.grad_scaler or torch.amp.GradScaler(enabled=False)
        set_for_project(self, "precision", self.precision.dtype)

    def run_step(self) -> Any:
        job.settings.apply("SOLVER.AMP.DTYPE")
        super().run_step()


def _without_total(loss: Callable[[Any], Any], batch: Any) -> Any:
    """Hookline would minimize an entry named `total_loss` alone, so it gets another name."""
    losses = loss(batch)
    if isinstance(losses, Mapping) and len(losses) > 1 and "total_loss" in losses:
        return {"loss/total_loss" if k == "total_loss" else k: v for k, v in losses.items()}
    return losses


def create_ddp_model(
    model: nn.Module, *, fp16_compression: bool = False, **kwargs: Any
) -> nn.Module:
    """Hookline's, after the changes to the model that the command line asks for."""
    cfg, given = job.settings.apply(*_MODEL_KEYS).clone(), job.settings.given
    if not any(key.startswith(_MODEL_KEYS) for key in given):
        return engine.create_ddp_model(model, fp16_compression=fp16_compression, **kwargs)
    kwargs.pop("device_ids", None)
    options = {"broadcast_buffers": True, "compression": "float16" * fp16_compression} | kwargs
    for name, value in options.items():
        if (key := f"PARALLEL.DDP.{name.upper()}") not in given:
            cfg.merge_from_other_cfg({key: value})
    cfg.MODEL.DEVICE = str(next(model.parameters()).device)
    compile_model(cfg, unwrap_model(model))
    return build_strategy(cfg).prepare(model)
