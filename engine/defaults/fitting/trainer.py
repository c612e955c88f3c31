"""The `DefaultTrainer` behind `fit`, whose `build_*` methods return the user's objects."""

import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from engine import comm
from engine.config import CfgNode
from engine.data import build_test_loader, build_train_loader
from engine.data.build import use_model_collate
from engine.data.dealing import ordering_of, set_ranks, share_of
from engine.data.evaluation_share import EvaluationShare
from engine.evaluation.results import flatten_results_dict, write_results
from engine.events import CommonMetricPrinter, EventWriter
from engine.hooks import EvalHook, Period
from engine.modeling.build import place_model
from engine.parallel import Objective, Strategy, strategy_of
from engine.parallel.calling import ModelLoss, call_model
from engine.parallel.lazy import lazy_names
from engine.parallel.materialize import TensorOwners
from engine.parallel.wrappers import named_parameters
from engine.protocols import HasCollate, implements
from engine.solver.build import complete_optimizer
from engine.train_loop import HookBase
from engine.utils import InputError
from engine.utils.devices import device_of, is_device_placement_deferred

from ..trainer import DefaultTrainer
from .arguments import FitArguments
from .undo import undone_by
from .validation import validate

logger = logging.getLogger(__name__)


class FitTrainer(DefaultTrainer):
    """Construct it as `FitTrainer.of(given, undo)(cfg)`, since `build_*` are class methods."""

    given: ClassVar[FitArguments]
    undo: ClassVar[ExitStack]

    @classmethod
    def of(cls, given: FitArguments, undo: ExitStack) -> type["FitTrainer"]:
        """Return the class for `given`. Closing `undo` reverts how it distributes those objects."""
        return type(cls.__name__, (cls,), {"given": given, "undo": undo})

    def __init__(self, cfg: CfgNode) -> None:
        self._named_groups = groups_by_name(self.given.optimizer, self.given.model)
        super().__init__(cfg)
        self.loss_fn = self.given.loss_fn
        with self.strategy.mesh.as_current():
            self._val = None if self.given.val is None else self._build_val_loader(cfg)

    # The model, the optimizer and the scheduler

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        model = cls.given.model
        if is_device_placement_deferred():
            if lazy_names(model):  # the originals need their shapes too
                cls._initialize_lazy(cfg, model, training=True)
            # The strategy shards these copies, so that the originals stay whole and on the host.
            with undone_by(cls.undo, model.modules()):
                TensorOwners(model).rewrap_parameters()
        return place_model(cfg, model)

    @classmethod
    def _distribute(
        cls, cfg: CfgNode, model: nn.Module, strategy: Strategy, training: bool
    ) -> nn.Module:
        with undone_by(cls.undo, model.modules()):
            return super()._distribute(cfg, model, strategy, training)

    @classmethod
    def _example_batch(cls, cfg: CfgNode, model: nn.Module, training: bool = True) -> Any:
        """Leave the user's loader as it is, so that training starts with this batch."""
        if isinstance(data := cls.given.train, Iterator):
            batch = next(data)
            cls.given.train = itertools.chain([batch], data)
            return batch
        ordering = ordering_of(data)
        generators = ordering.generators()
        batch = super()._example_batch(cfg, model)
        ordering.set_generators(generators)
        return batch

    @classmethod
    def _call(cls, model: nn.Module, batch: Any) -> Any:
        return call_model(model, ModelLoss(model, cls.given.loss_fn).split(batch)[0])

    def _build_objectives(self, model: nn.Module) -> list[Objective]:
        loss_fn = self.given.loss_fn
        if isinstance(loss_fn, nn.Module):  # it may have class weights
            loss_fn.to(device_of(model))
        return [Objective.of_model(model, self._adopt_optimizer(model), loss_fn)]

    def _adopt_optimizer(self, model: nn.Module) -> Optimizer:
        """Return the user's optimizer with the distributed model's parameters, and its state."""
        optimizer, parameters = self.given.optimizer, named_parameters(model)
        for group in optimizer.param_groups if self.given.scheduler is None else ():
            group.pop("initial_lr", None)  # an earlier scheduler's would hide an edit of the rate
        saved = optimizer.state_dict()
        optimizer.state.clear()
        for group, named in zip(optimizer.param_groups, self._named_groups, strict=True):
            group["params"] = [parameters[name] for name in named["params"]]
        with undone_by(self.undo, [optimizer]):
            distributed = complete_optimizer(self.cfg, model, optimizer)
        if saved["state"]:
            strategy_of(model).load_optimizer_state(distributed, saved)
        return distributed

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: Optimizer) -> Any:
        for scheduler in _with_nested(cls.given.scheduler):
            with undone_by(cls.undo, [scheduler]):
                scheduler.optimizer = optimizer  # under zero, it wraps the user's
        return cls.given.scheduler

    # The data

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        data = cls.given.train
        if cls.given.is_dataset(data) and not isinstance(data, IterableDataset):
            return build_train_loader(cfg, dataset=data)
        if cls.given.is_copy:
            set_ranks(data)
        loader = share_of(cls._as_loader(cfg, data))
        if cfg.SOLVER.MAX_EPOCHS and loader.batches_per_epoch is None:
            raise InputError("fit's train has no length. Give iterations in place of epochs.")
        return loader

    def _build_val_loader(self, cfg: CfgNode) -> EvaluationShare:
        data = self.given.val
        if self.given.is_dataset(data) and not isinstance(data, IterableDataset):
            loader = build_test_loader(cfg, dataset=data)
            use_model_collate(loader, self.model)
            return EvaluationShare(loader)
        return EvaluationShare(self._as_loader(cfg, data))

    @classmethod
    def _as_loader(cls, cfg: CfgNode, data: Any) -> Any:
        """Return a loader as it is, and an iterable data set in batches."""
        if not cls.given.is_dataset(data):
            return data
        owners = [each for each in (cls.given.model, data) if implements(each, HasCollate)]
        return DataLoader(
            data,
            cls.given.batch_size,
            num_workers=max(cfg.DATALOADER.NUM_WORKERS, 0),
            collate_fn=owners[0].collate_fn if owners else None,
        )

    # Evaluation and output

    @property
    def evaluates(self) -> bool:
        return self.given.val is not None

    def test(self, cfg: CfgNode, model: nn.Module) -> dict[str, Any]:  # type: ignore[override]
        assert self._val is not None
        results = {"val": validate(self, self._val, self.given.metrics)}
        values = flatten_results_dict(results).items()
        logger.info("  ".join(f"{name}: {value:.4g}" for name, value in values))
        if cfg.OUTPUT_DIR and comm.is_main_process():
            write_results(cfg.OUTPUT_DIR, {"val": results})
        return results

    def build_hooks(self) -> list[HookBase]:
        built = super().build_hooks()
        steps, epochs = self._training_data.steps_per_epoch, self.cfg.TEST.EVAL_EPOCHS
        if not self._data_feed.ends_epochs_together() and steps and epochs:
            for hook in built:
                if type(hook) is EvalHook:
                    hook.period = Period(math.ceil(steps * epochs))
        return built

    def build_writers(self) -> list[EventWriter]:
        writers = super().build_writers()
        for writer in writers:
            if isinstance(writer, CommonMetricPrinter):
                writer.show_bar(seconds=0.2 if self.given.in_notebook else 30)
        return writers


def groups_by_name(optimizer: Optimizer, model: nn.Module) -> list[dict[str, Any]]:
    """Return copies of the optimizer's groups, with names in place of the parameters."""
    names = {parameter: name for name, parameter in named_parameters(model).items()}
    return [g | {"params": [names[p] for p in g["params"]]} for g in optimizer.param_groups]


def _with_nested(scheduler: Any) -> Iterator[Any]:
    """Yield a scheduler that has an optimizer, and those that it chains."""
    if hasattr(scheduler, "optimizer"):
        yield scheduler
        for nested in getattr(scheduler, "_schedulers", ()):
            yield from _with_nested(nested)
