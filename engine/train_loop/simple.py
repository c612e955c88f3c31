"""`SimpleTrainer` and `AMPTrainer`: the training step."""

import inspect
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from engine.checkpoint.resized import initial_shapes
from engine.data.feed import Feed, make_feed
from engine.events import get_event_storage
from engine.loop.state import StepResult
from engine.loop.step_context import ModelStepContext
from engine.loop.step_recovery import StepRecovery
from engine.modeling.modes import TrainingModes
from engine.parallel import Objective, strategy_of, unwrap_model
from engine.parallel.calling import LossWeight, own_loss_weight
from engine.parallel.lookup import distributed
from engine.parallel.objective import Losses, LossNames
from engine.parallel.weighting import weight_of
from engine.solver import Precision
from engine.solver.compatibility import GradientCheck
from engine.solver.optimizer_state import OptimizerState
from engine.solver.optimizers import step_with_closure
from engine.utils import InputError
from engine.utils.devices import device_of

from .base import TrainerBase, copied_losses


class SimpleTrainer(TrainerBase):
    """Trains a model that returns its loss, or a dict of losses, for a batch.

    Args:
        model: on several ranks it is wrapped in DDP, unless it is distributed already.
        data_loader: any iterable of batches. A finite one is started again at its end.
        optimizer: the optimizer, or a list of `Objective`s to train several networks.
        gather_metric_period: record only every n-th step's losses.
        zero_grad_before_forward: ignored. Gradients are always zeroed before the forward pass.
        async_write_metrics: ignored. The step never waits for metrics.
        loss_fn: trains a plain model on `(input, target)` batches.
        accumulate_steps: the number of the loader's batches in each update.
        precision: float32 by default.
        loss_weight: returns how many terms the mean loss has on a batch, such as its tokens. By
            default it is the model's method of that name.
        recovery: an `engine.recovery.Recovery`. Without one, a bad step ends the run.

    Attributes:
        moves_batches: a subclass whose model moves its input to the device may set this to False.
    """

    moves_batches = True
    _can_be_inner = True
    _step_context: ModelStepContext

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: Optimizer | Sequence[Objective],
        gather_metric_period: int = 1,
        zero_grad_before_forward: bool = False,
        async_write_metrics: bool = False,
        *,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        accumulate_steps: int = 1,
        precision: Precision | None = None,
        loss_weight: LossWeight | None = None,
        recovery: StepRecovery | None = None,
    ) -> None:
        super().__init__()
        if accumulate_steps < 1 or gather_metric_period < 1:
            raise InputError("accumulate_steps and gather_metric_period must be 1 or more.")
        self._modes = TrainingModes(model, unwrap_model(model))
        model = model if isinstance(optimizer, Sequence) else distributed(model, optimizer)
        self.model = model
        self.strategy = strategy_of(model)
        if isinstance(optimizer, Sequence):
            self.objectives = self.strategy.checked(optimizer)
        else:
            self.objectives = [Objective.of_model(model, optimizer, loss_fn)]
        for objective in self.objectives:
            own = objective.loss_weight or own_loss_weight(unwrap_model(model))
            objective.loss_weight = loss_weight or own
        self.objective = self.objectives[0]  # the one whose gradients `after_backward` sees
        self.loss_fn = loss_fn
        self.precision = precision or Precision()
        self._recovery = recovery or StepRecovery()
        self.accumulate_steps = accumulate_steps
        self.gather_metric_period = gather_metric_period
        self._data_feed = self._make_feed(data_loader)
        self._optimizers = OptimizerState(self.objectives, self.strategy, model)
        self._loss_names = LossNames()
        self._gradient_check = GradientCheck(model)
        initial_shapes(unwrap_model(model))  # a checkpointer may be built after training
        self._connect_to_loop()

    def _connect_to_loop(self) -> None:
        """Build the parts that refer to the loop, which is the outer trainer's if there is one."""
        self._step_context = ModelStepContext(weakref.proxy(self._outer_trainer()))
        self._data_feed.guard = self._step_context.loading

    def run_step(self) -> StepResult | None:
        self._step_context.freezing.update()  # an override may have changed flags
        started = time.perf_counter()
        micro_batches = self.next_batches(self.accumulate_steps)
        data_time = time.perf_counter() - started
        losses: dict[str, Losses] = {}
        applied: Any = True
        skip: bool | torch.Tensor = False
        for objective in self.objectives:
            if (self.iter + 1) % objective.period == 0:
                self.objective = objective
                own = losses[objective.name] = self._compute_gradients(micro_batches)
                self.after_backward()
                skip = self._recovery.should_skip(objective, own)
                applied &= self._step_optimizer(own, micro_batches, skip)
        merged = self._loss_names.merge(losses)
        weight = weight_of(losses.get(self.objective.name))
        result = self.step_result = StepResult(merged, data_time, applied, weight, skip)
        # The losses are recorded here, since an override may call this and return None.
        if (self.iter + 1) % self.gather_metric_period == 0:
            self.storage.losses.add(self.iter, merged, data_time, weight)
        return result

    def next_batches(self, count: int = 1) -> list[Any]:
        """Return the loader's next `count` batches. In `run_step`, all ranks must call this.

        If one fails to load on any rank, the run is saved as it was after the previous step.
        """
        batches = self._step_context.loading.load_together(self._data_feed, count)
        self._recovery.after_load()
        return batches

    def _compute_gradients(self, micro_batches: list[Any]) -> Losses:
        objective = self.objective
        objective.optimizer.zero_grad()
        with self._step_context.time.communication.around_passes(objective.optimizer):
            losses = self._recovery.compute_gradients(self, micro_batches)
        try:
            self.precision.unscale(objective.optimizer)
        except (RuntimeError, ValueError):
            self._gradient_check.explain_unscaling(objective.optimizer)
            raise
        return losses

    def _step_optimizer(
        self, losses: Losses, micro_batches: list[Any], skip: bool | torch.Tensor
    ) -> bool | torch.Tensor:
        """Clipping is a hook on the optimizer, so it happens within this."""
        optimizer = self.objective.optimizer
        self._gradient_check.before_update(optimizer)
        if isinstance(optimizer, LBFGS) and not skip:
            step_with_closure(optimizer, losses, lambda: self._compute_gradients(micro_batches))
            return True
        return self.precision.step_unless(skip, optimizer)

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, or with several objectives the first one's."""
        return self.objectives[0].optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self.objectives[0].optimizer = optimizer

    @property
    def data_loader(self) -> Any:
        return self._data_feed.loader

    @data_loader.setter
    def data_loader(self, data_loader: Iterable[Any]) -> None:
        self._data_feed = self._make_feed(data_loader)
        self._data_feed.guard = self._step_context.loading

    @property
    def _data_loader_iter(self) -> Iterator[Any]:
        """The batches, for a subclass's `run_step`."""
        return self._data_feed

    @_data_loader_iter.setter
    def _data_loader_iter(self, batches: Iterator[Any]) -> None:
        variables = inspect.getgeneratorlocals(batches) if inspect.isgenerator(batches) else {}
        # `iter(self.data_loader)` would hide the loader's position, so it stands for the loader.
        is_of_loader = variables.get("self") is self._data_feed.loader
        if batches is not self._data_feed:
            self.data_loader = self._data_feed.loader if is_of_loader else batches

    def _make_feed(self, data_loader: Iterable[Any]) -> Feed:
        device = device_of(self.model) if self.moves_batches else None
        feed = make_feed(data_loader, device, self.finished_epochs, self.strategy.mesh)
        self._recovery.watch(feed)
        return feed

    def reset_data_loader(self, data_loader_builder: Callable[[], Iterable[Any]]) -> None:
        """Continue with the loader that `data_loader_builder()` returns."""
        self.data_loader = data_loader_builder()

    def _write_metrics(
        self, loss_dict: Mapping[str, Any], data_time: float, prefix: str = ""
    ) -> None:
        """Record the losses of a subclass's `run_step` that returns None."""
        if (self.iter + 1) % self.gather_metric_period == 0:
            self.write_metrics(loss_dict, data_time, self.iter, prefix)

    @staticmethod
    def write_metrics(
        loss_dict: Mapping[str, Any], data_time: float, cur_iter: int, prefix: str = ""
    ) -> None:
        """Record losses in the current storage, without reading them from the device."""
        get_event_storage().losses.add(cur_iter, copied_losses(loss_dict, prefix), data_time)


class AMPTrainer(SimpleTrainer):
    """A `SimpleTrainer` in mixed precision.

    Args:
        grad_scaler: used in place of the one that float16 gets by default.
        precision: by default float16 on CUDA and bfloat16 elsewhere.
        log_grad_scaler: record the scale at each step, which waits for the device.
    """

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: Optimizer | Sequence[Objective],
        gather_metric_period: int = 1,
        zero_grad_before_forward: bool = False,
        grad_scaler: torch.amp.GradScaler | None = None,
        precision: torch.dtype | None = None,
        log_grad_scaler: bool = False,
        async_write_metrics: bool = False,
        **options: Any,
    ) -> None:
        mixed = Precision(precision, device_of(model).type, grad_scaler, log_grad_scaler)
        super().__init__(
            model, data_loader, optimizer, gather_metric_period, precision=mixed, **options
        )

    @property
    def grad_scaler(self) -> Any:
        """The gradient scaler, or None if the precision needs none."""
        return self.precision.scaler

    @grad_scaler.setter
    def grad_scaler(self, scaler: Any) -> None:
        self.precision.scaler = scaler
