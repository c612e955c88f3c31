"""The training loop and the training step."""

import logging
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer

from engine import comm
from engine.checkpoint.run_folder import RunFolder
from engine.data.feed import make_feed
from engine.events import EventStorage, get_event_storage
from engine.launcher.watchdog import watchdog
from engine.loop.hook_base import HookBase
from engine.loop.hook_runner import check_hook
from engine.loop.rank_state import Parts, buffer_parts, load_buffer_parts
from engine.loop.resumable import ResumableTrainer
from engine.parallel import Objective, strategy_of
from engine.solver import Precision
from engine.solver.closures import step_with_closure
from engine.solver.resuming import OptimizerState
from engine.utils import InputError, report_progress
from engine.utils.devices import device_of
from engine.utils.logger import ensure_logger
from engine.utils.signals import Interrupted, stop_signals
from engine.utils.tensors import copy_of

logger = logging.getLogger(__name__)

# The losses are averaged over the ranks, and checked, at least this often.
_LONGEST_LOSS_PERIOD = 100


class TrainerBase(ResumableTrainer):
    """A loop that calls `run_step` with hooks around it, and knows nothing of models.

    Attributes:
        results: what the latest evaluation returned.
        error: what ended training early; None while all is well.
        watchdog_timeout: the seconds without progress after which `launch` reports a hang.
    """

    def __init__(self) -> None:
        super().__init__()
        self.results: Any = None
        self.error: BaseException | None = None
        self.watchdog_timeout = 1800.0
        self._hooks: list[HookBase] = []
        self._loss_periods: set[int] = set()
        self._stepping = False

    def register_hooks(self, hooks: Iterable[HookBase | None]) -> None:
        """Add `hooks`, skipping any None. They run by priority, then in this order."""
        for hook in hooks:
            if hook is not None:
                check_hook(hook)
                hook.trainer = weakref.proxy(self)
                self._hooks.append(hook)
        self._runner.arrange(self._hooks)
        self._restore_hooks()

    def train(self, start_iter: int, max_iter: int) -> Any:
        """Run the iterations from `start_iter` up to, but without, `max_iter`."""
        self.iter = self.start_iter = start_iter
        self.max_iter, self.finished_iter, self.error = max_iter, start_iter - 1, None
        with ExitStack() as stack:
            self.storage = stack.enter_context(EventStorage(start_iter))
            stack.enter_context(stop_signals.handled())
            stack.enter_context(stop_signals.deferred())
            stack.enter_context(watchdog(self.watchdog_timeout))
            try:
                self._begin()
                while self.finished_iter < self._stopping.last_iter:
                    self.iter = self.storage.iter = self.finished_iter + 1
                    self.before_step()
                    self.run_step()
                    self._close_step()
                    self.after_step()
                    self._stopping.speak(self.iter)
                self._conclude()
            except BaseException as error:
                self.on_exception(error)
                raise
            finally:
                self.after_train()

    def run_step(self) -> None:
        """One update."""
        raise NotImplementedError

    # What hooks may ask of the trainer

    def request_stop(self, reason: str = "a hook asked for it") -> None:
        """End training on all ranks, with a final checkpoint and evaluation. Any one may ask.

        The next iteration is the last, however many ranks there are: that is how long the request
        takes to reach them. Asked in `before_train`, no iteration runs.
        """
        self._stopping.ask([(self.iter + 1 if self._stepping else self.finished_iter, str(reason))])

    @property
    def stop_reason(self) -> str | None:
        """Why training ends before `max_iter`, once all ranks know."""
        return self._stopping.reason

    @property
    def is_last_step(self) -> bool:
        """In `after_step`: whether training ends here, at `max_iter` or on request."""
        return self.iter >= self._stopping.last_iter

    @property
    def hooks(self) -> list[HookBase]:
        """The hooks, in the order in which they run."""
        return list(self._runner.hooks.values())

    def on_all_ranks(self, hook: HookBase) -> bool:
        """Whether every rank has `hook`, so that it may start collectives."""
        return self._runner.is_everywhere(hook)

    def secure_progress(self) -> None:
        """Save, from an `after_step` that may fail; a resumed run starts with that `after_step`.

        All ranks must call this.
        """
        self.unfinished_hook = self._runner.running
        try:
            self._runner.run(self._runner.calls["secure_progress"])
        finally:
            self._runner.running, self.unfinished_hook = self.unfinished_hook, ""
        comm.synchronize()

    # The events

    def before_train(self) -> None:
        self._runner.run(self._runner.calls["before_train"])

    def before_step(self) -> None:
        if self.epoch != self.finished_epochs:
            self.epoch = self.finished_epochs
            self._runner.run(self._runner.calls["before_epoch"])
        self._runner.run(self._runner.calls["before_step"])

    def after_backward(self) -> None:
        self._runner.run(self._runner.calls["after_backward"])

    def after_step(self) -> None:
        event = "after_step" if self.epoch == self.finished_epochs else "after_epoch"
        self._runner.run(self._runner.calls_from(self.unfinished_hook, event))

    def on_exception(self, error: BaseException) -> None:
        self.error = error
        if isinstance(error, Interrupted) and error.agreed:
            self._runner.run(self._runner.calls["on_exception"], error)
            comm.synchronize()  # the first rank to leave ends the job, so none may before the save
        else:
            with comm.alone():
                self._runner.run_despite_errors(self._runner.calls["on_exception"], error)

    def after_train(self) -> None:
        remaining = iter(self._runner.calls["after_train"])
        try:
            if self.error is None:
                self._runner.run(remaining)
                self._runner.log_times()
        except BaseException as error:
            self.on_exception(error)
            raise
        finally:
            with nullcontext() if getattr(self.error, "agreed", False) else comm.alone():
                self._runner.run_despite_errors(remaining)

    # The loop's own book-keeping

    def _begin(self) -> None:
        ensure_logger(comm.get_rank())
        logger.info("Training from iteration %d to %d.", self.start_iter, self.max_iter)
        self._stepping = False
        self._loss_periods = self._runner.begin(self._hooks) | {_LONGEST_LOSS_PERIOD}
        RunFolder.begin_claimed(self.start_iter if self.resumed or self.start_iter else None)
        self._restore_storage()
        self.before_train()
        self._prepare_steps()
        self._restore_random_state()
        self._stopping.begin(self.max_iter)
        self._stepping = True
        if self.unfinished_hook:
            self.iter = self.storage.iter = self.finished_iter
            self.after_step()
            self.unfinished_hook = ""
            self._stopping.listen()
            self._stopping.speak(self.iter)

    def _prepare_steps(self) -> None:
        """A subclass's last chance to do things that draw random numbers."""

    def _close_step(self) -> None:
        self.finished_iter = self.iter
        report_progress()
        self._stopping.listen()
        for period in self._loss_periods:
            if (self.iter + 1) % period == 0 or self.iter >= self._stopping.last_iter:
                return self.storage.losses.share()

    def _conclude(self) -> None:
        self.iter = self.storage.iter = self.finished_iter + 1
        self._stopping.request = None  # it is fulfilled, and binds no later launch


class SimpleTrainer(TrainerBase):
    """Trains a model that returns its loss, or a dict of losses, for a batch.

    Args:
        model: bare, or already wrapped for several ranks, as by `create_ddp_model`.
        data_loader: any iterable of batches. A finite one is started again at its end.
        optimizer: the optimizer, or a list of `Objective`s to train several networks.
        gather_metric_period: record only every n-th step's losses.
        zero_grad_before_forward: accepted for Detectron2's sake; that is always when it happens.
        async_write_metrics: likewise; the step never waits for metrics.
        loss_fn: trains a plain model on `(input, target)` batches.
        accumulate_steps: the loader's batches in each update.
        precision: float32 by default.
    """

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
    ) -> None:
        super().__init__()
        if accumulate_steps < 1 or gather_metric_period < 1:
            raise InputError("accumulate_steps and gather_metric_period must be 1 or more.")
        self.model = model.train()
        self.strategy = strategy_of(model)
        if isinstance(optimizer, Sequence):
            self.objectives = self.strategy.checked(optimizer)
        else:
            self.objectives = [Objective.of_model(model, optimizer, loss_fn)]
        self.objective = self.objectives[0]  # the one whose gradients `after_backward` sees
        self.loss_fn = loss_fn
        self.precision = precision or Precision()
        self.accumulate_steps = accumulate_steps
        self.gather_metric_period = gather_metric_period
        self._data_loader_iter = make_feed(data_loader, device_of(model))
        self._optimizers = OptimizerState(self.objectives, self.strategy)

    def run_step(self) -> None:
        started = time.perf_counter()
        micro_batches = [next(self._data_loader_iter) for _ in range(self.accumulate_steps)]
        data_time = time.perf_counter() - started
        losses = {}
        for objective in self.objectives:
            if (self.iter + 1) % objective.period == 0:
                self.objective = objective
                losses.update(self._update(objective, micro_batches))
        if (self.iter + 1) % self.gather_metric_period == 0:
            self.storage.losses.add(self.iter, losses, data_time)

    def _update(self, objective: Objective, micro_batches: list[Any]) -> dict[str, torch.Tensor]:
        def gradients() -> dict[str, torch.Tensor]:
            objective.optimizer.zero_grad()
            losses = self.strategy.forward_backward(objective, micro_batches, self.precision)
            self.precision.unscale(objective.optimizer)
            return losses

        losses = gradients()
        self.after_backward()
        if isinstance(objective.optimizer, LBFGS):
            step_with_closure(objective.optimizer, losses, gradients)
        else:
            self.precision.step(objective.optimizer)  # clipping, if any, is part of the step
        return losses

    @property
    def optimizer(self) -> Optimizer:
        """The (first objective's) optimizer."""
        return self.objectives[0].optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self.objectives[0].optimizer = optimizer

    @property
    def data_loader(self) -> Any:
        return self._data_loader_iter.loader

    @data_loader.setter
    def data_loader(self, data_loader: Iterable[Any]) -> None:
        self._data_loader_iter = make_feed(data_loader, device_of(self.model), self.finished_epochs)

    def reset_data_loader(self, data_loader_builder: Callable[[], Iterable[Any]]) -> None:
        """Go on with the loader that `data_loader_builder()` returns."""
        self.data_loader = data_loader_builder()

    def _write_metrics(
        self, loss_dict: Mapping[str, Any], data_time: float, prefix: str = ""
    ) -> None:
        """Record the losses of a `run_step` of your own."""
        if (self.iter + 1) % self.gather_metric_period == 0:
            self.write_metrics(loss_dict, data_time, self.iter, prefix)

    @staticmethod
    def write_metrics(
        loss_dict: Mapping[str, Any], data_time: float, cur_iter: int, prefix: str = ""
    ) -> None:
        """Record losses in the current storage, without reading them from the device."""
        losses = {prefix + name: copy_of(torch.as_tensor(loss)) for name, loss in loss_dict.items()}
        get_event_storage().losses.add(cur_iter, losses, data_time)

    def _prepare_steps(self) -> None:
        self.strategy.warm_up(self.model)
        self._data_loader_iter.start()
        self.ranks_share_epochs = self._data_loader_iter.ends_epochs_together()

    def _close_step(self) -> None:
        self.finished_epochs = self._data_loader_iter.epoch
        super()._close_step()

    def _shared_state(self) -> dict[str, Any]:
        own = {
            "optimizers": self._optimizers.state_dict(),
            "precision": self.precision.state_dict(),
        }
        return super()._shared_state() | own

    def _rank_state(self) -> Parts:
        data = {"data": self._data_loader_iter.state_dict()}
        return super()._rank_state() | data | buffer_parts(self.model)

    def _load_state(self, shared: dict[str, Any], own: Parts) -> None:
        self._optimizers.load_state_dict(self._on_saved_devices("optimizers", shared["optimizers"]))
        self.precision.load_state_dict(shared["precision"])
        self._data_loader_iter.load_state_dict(self._on_saved_devices("data", own["data"]))
        load_buffer_parts(self.model, own)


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
        self.grad_scaler = mixed.scaler
