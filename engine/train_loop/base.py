"""`TrainerBase`: the training loop."""

import functools
import logging
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from engine import comm
from engine.events import EventStorage
from engine.launcher.failure import set_iteration
from engine.launcher.watchdog import Phase, current_timeouts, set_timeouts, watched_as
from engine.loop import saved_state
from engine.loop.dispatcher import HookDispatcher
from engine.loop.exchange import create_all_gather
from engine.loop.hook_base import HookBase, check_hook
from engine.loop.inner_trainer import share_attributes
from engine.loop.own_loop import Event, OwnLoop, loop_event
from engine.loop.state import StepResult, TrainState
from engine.loop.step_context import StepContext
from engine.loop.step_recovery import StepRecovery
from engine.loop.stop import StopController, is_agreed
from engine.parallel import Strategy, strategy_of
from engine.parallel.gloo_threads import stop_gloo_preempting
from engine.parallel.objective import TOTAL, Losses
from engine.utils import InputError, report_progress
from engine.utils.current_run import current_run
from engine.utils.logger import ensure_logger
from engine.utils.tensors import detached_copy

logger = logging.getLogger(__name__)

# The losses are averaged over the ranks, and checked for NaN, at least this often.
_LONGEST_LOSS_PERIOD = 100


def _view(name: str) -> Any:
    """Return a property that reads and writes the attribute `name` of a trainer's `TrainState`."""
    read = operator.attrgetter(f"_train_state.{name}")
    return property(read, lambda trainer, value: setattr(trainer._train_state, name, value))


class TrainerBase:
    """A loop that calls `run_step` with hooks around it.

    Attributes:
        iter: the current iteration. After a load, it is the last finished one.
        finished_iter, epoch, finished_epochs, unfinished_hook: see `TrainState`.
        start_iter, max_iter: the arguments of `train`.
        ranks_share_epochs: whether each epoch ends at the same step on every rank.
        resumed: whether a saved state has been loaded.
        storage: the metrics.
        step_result: this iteration's `StepResult`, once `run_step` has produced one.
        results: what the latest evaluation returned.
        error: the exception that ended training, if any.
        watchdog_timeout: the seconds without progress after which `launch` reports a hang.
        shares_inner_trainer: a `SimpleTrainer` in `_trainer` shares this one's state and hooks.
    """

    iter: int = _view("iter").setter(lambda trainer, value: trainer._train_state.set_iter(value))
    finished_iter: int = _view("finished_iter")
    epoch: int = _view("epoch")
    finished_epochs: int = _view("finished_epochs")
    unfinished_hook: str = _view("unfinished_hook")
    shares_inner_trainer = False
    _inner_trainer: Any = None  # see `_trainer`
    _can_be_inner = False
    _recovery = StepRecovery()

    def __init__(self) -> None:
        self.start_iter = self.max_iter = 0
        self.ranks_share_epochs = True
        self.resumed = False
        self.storage = EventStorage()
        self.step_result: StepResult | None = None
        self.results: Any = None
        self.error: BaseException | None = None
        self.watchdog_timeout = current_timeouts().usual
        self._hooks: list[HookBase] = []
        self._loss_periods: set[int] = set()
        self._train_state = TrainState()
        self._dispatcher = HookDispatcher()
        self._stopping = StopController(self._train_state)
        self._saved_state = saved_state.SavedState(
            self._train_state, self._dispatcher, self._stopping
        )
        self._own_loop = OwnLoop(weakref.proxy(self))
        self._outer_trainer = weakref.ref(self)
        self._step_context = StepContext()
        if self._inner_trainer:
            self._inner_trainer._connect_to_loop()

    @functools.cached_property
    def _train_state(self) -> TrainState:
        """Lets a subclass assign `self.epoch` before `__init__`, which then resets it."""
        return TrainState()

    @property
    def _trainer(self) -> Any:
        """The trainer that makes the steps, if a subclass has built one. See `inner_trainer`."""
        return vars(self)["_trainer"] if "_trainer" in vars(self) else self._default_inner()

    @_trainer.setter
    def _trainer(self, inner: Any) -> None:
        vars(self)["_trainer"] = inner
        if self.shares_inner_trainer and getattr(inner, "_can_be_inner", False):
            if "_hooks" not in vars(self):
                TrainerBase.__init__(self)
            share_attributes(self, inner, of_the_loop=vars(TrainerBase()))
            self._inner_trainer = inner
            inner._connect_to_loop()

    def _default_inner(self) -> "TrainerBase":
        raise AttributeError("_trainer")

    def register_hooks(self, hooks: Iterable[HookBase | None]) -> None:
        """Add `hooks`, skipping any None. They run by priority, then in this order."""
        for hook in hooks:
            if hook is not None:
                check_hook(hook)
                hook.trainer = weakref.proxy(self)
                self._hooks.append(hook)
        self._dispatcher.set_hooks(self._hooks)
        self._saved_state.restore_hooks(_model_of(self))

    # The loop

    def train(self, start_iter: int, max_iter: int) -> Any:
        """Run the iterations from `start_iter` up to, but not including, `max_iter`."""
        self.start_iter, self.max_iter, self.storage = start_iter, max_iter, EventStorage()
        with self._own_loop.suspended(), self._training_context():
            try:
                self._begin(self.before_train, max_iter)
                while self.finished_iter < self._stopping.last_iter:
                    self._open_step(self.finished_iter + 1, self.before_step)
                    result = self._step_context.run(self.run_step)
                    self._close_step(result, self.after_step)
                self._leave_loop()
            except BaseException as error:
                self.on_exception(error)
                raise
            finally:
                self.after_train()

    def run_step(self) -> StepResult | None:
        """Make one update. The losses of a returned `StepResult` are recorded."""
        raise NotImplementedError

    @contextmanager
    def _training_context(self) -> Iterator[None]:
        self.error = None
        self._go_to_iteration(self.start_iter)
        set_timeouts(usual=self.watchdog_timeout)
        signals = self._stopping.catching_signals()
        with self.storage, signals, watched_as(Phase.STEPS), self._step_context.training():
            try:
                yield
            finally:  # the storage may outlive the other ranks
                self.storage.losses.all_gather = comm.all_gather

    def _begin(self, before_train: Event, max_iter: int) -> None:
        ensure_logger(comm.get_rank())
        logger.info("Training from iteration %d to %d.", self.start_iter, self.max_iter)
        self._dispatcher.start(self._hooks, weakref.proxy(self))
        if len(set(starts := comm.all_gather((self.start_iter, self.unfinished_hook)))) > 1:
            raise InputError(
                f"The ranks start at different points: {starts}. Load the trainer's state on every "
                "rank, with the same checkpointer."
            )
        # A writer on rank 0 alone, such as that of LOG_PERIOD, needs all ranks to share losses.
        by_rank = comm.all_gather({hook.loss_period for hook in self._hooks if hook.loss_period})
        self._loss_periods = {_LONGEST_LOSS_PERIOD}.union(*by_rank)
        self.storage.losses.all_gather = create_all_gather()
        stop_gloo_preempting()
        if run := current_run():
            run.start(self.start_iter if self.resumed or self.start_iter else None)
        comm.synchronize()  # no hook may write to the folder while rank 0 moves an earlier run
        self._saved_state.correct_shared_hooks(_model_of(self))
        self._saved_state.restore_metrics(self.storage)
        before_train()
        self._step_context.prepare()
        self._saved_state.restore_random_state()
        self._stopping.start(max_iter)
        self._recovery.start(weakref.proxy(self))
        if run:
            run.on_train(self)
        if self.unfinished_hook:
            self._complete_after_step()

    def _complete_after_step(self) -> None:
        """Run the rest of the `after_step` in which the checkpoint was saved, as for evaluation."""
        self._go_to_iteration(self.finished_iter)
        self._train_state.step_finished = True
        self.after_step()
        self.unfinished_hook = ""
        self._stopping.end_step()

    def _go_to_iteration(self, iteration: int) -> None:
        state = self._train_state
        state.iter = self.storage.iter = iteration
        state.step_finished, self.step_result = False, None

    def _open_step(self, iteration: int, before_step: Event) -> None:
        self._go_to_iteration(iteration)
        self._step_context.open(before_step)

    def _close_step(self, result: StepResult | None, after_step: Event) -> None:
        self._step_context.close()
        self._train_state.step_finished = True
        report_progress()
        # `SimpleTrainer.run_step` has recorded its own result. One from an override replaces it.
        if result is not self.step_result and isinstance(result, StepResult):
            self.step_result = result
            self.storage.losses.discard(self.iter)
            losses = copied_losses(result.losses)
            self.storage.losses.add(self.iter, losses, result.data_time, result.weight)
        self._stopping.poll()
        if self._recovery.end_step(self._share_losses_if_due()):
            after_step()
        elif self.unfinished_hook:
            return self._complete_after_step()
        self._stopping.end_step()

    def _rewind(self, load: Callable[[], object]) -> None:
        """Continue from the earlier checkpoint that `load` loads, but with the next data."""
        self.storage.losses.share()
        with self._stopping.rewinding(self.max_iter):
            self._step_context.rewind(load)
        self.start_iter = min(self.start_iter, self.iter + 1)
        self.storage.iter, self.step_result = self.iter + 1, None
        self._saved_state.rewind(self.storage)
        self.storage.iter = self.iter
        self._dispatcher.dispatch("after_rollback")

    def _leave_loop(self) -> None:
        self._go_to_iteration(self.finished_iter + 1)
        self._stopping.pending = None  # it must not stop a run that resumes from here

    def _share_losses_if_due(self) -> bool:
        done, is_last = self.iter + 1, self.is_last_step
        for period in self._loss_periods:
            if is_last or done % period == 0:
                self.storage.losses.share()
                return True
        return False

    # The events

    @loop_event
    def before_train(self) -> None:
        self._dispatcher.dispatch("before_train")

    @loop_event
    def before_step(self) -> None:
        state = self._train_state
        if state.epoch != state.finished_epochs:
            state.epoch = state.finished_epochs
            self._dispatcher.dispatch("before_epoch")
        self._dispatcher.dispatch("before_step")

    def after_backward(self) -> None:
        self._dispatcher.dispatch("after_backward")

    @loop_event
    def after_step(self) -> None:
        state = self._train_state
        event = "after_step" if state.epoch == state.finished_epochs else "after_step_and_epoch"
        if state.unfinished_hook:
            self._dispatcher.dispatch_from(state.unfinished_hook, event)
        else:
            self._dispatcher.dispatch(event)

    def on_exception(self, error: BaseException) -> None:
        self.error = error
        set_iteration(error, self.iter)
        self._recovery.on_exception(error)
        calls = self._dispatcher.calls["on_exception"]
        if is_agreed(error):
            # An error in one hook must not keep the checkpoint hook from saving.
            errors = self._dispatcher.run_despite_errors(calls, error)
            comm.synchronize()  # the first rank to exit ends the job, so all wait for the save
            if errors:
                raise errors[0]
        else:
            with comm.collectives_disabled():
                self._dispatcher.run_despite_errors(calls, error)

    @loop_event
    def after_train(self) -> None:
        self._run_after_train()

    def _run_after_train(self) -> None:
        remaining = iter(self._dispatcher.calls["after_train"])
        try:
            if self.error is None:
                self._dispatcher.run(remaining)
                self._dispatcher.log_times()
                self._step_context.log_time()
        except BaseException as error:
            self.on_exception(error)
            raise
        finally:
            with nullcontext() if is_agreed(self.error) else comm.collectives_disabled():
                self._dispatcher.run_despite_errors(remaining)

    # For hooks

    def request_stop(self, reason: str = "a hook asked for it") -> None:
        """End training on all ranks, with a final checkpoint and evaluation. Any rank may ask.

        The next iteration is the last, on any number of ranks. If this is called in
        `before_train`, no iteration runs.
        """
        self._stopping.request(str(reason))

    @property
    def stop_reason(self) -> str | None:
        """Why training ends before `max_iter`, once all ranks have agreed on it."""
        return self._stopping.reason

    @property
    def is_last_step(self) -> bool:
        """In `after_step`, whether training ends here, at `max_iter` or on request."""
        return self.iter >= self._stopping.last_iter

    @property
    def hooks(self) -> list[HookBase]:
        """The hooks, in the order in which they run."""
        return list(self._dispatcher.hooks.values())

    @functools.cached_property
    def strategy(self) -> Strategy:
        """The parallelism strategy of `self.model`."""
        return strategy_of(_model_of(self))

    def on_all_ranks(self, hook: HookBase) -> bool:
        """Return whether every rank has `hook`, so that it may start collectives."""
        return self._dispatcher.on_all_ranks(hook)

    def secure_progress(self) -> None:
        """Save a checkpoint from an `after_step` that may fail. All ranks must call this.

        A run that resumes from it starts with that `after_step`.
        """
        with self._marking_unfinished():
            self._dispatcher.dispatch_nested("secure_progress")
        comm.synchronize()

    @contextmanager
    def _marking_unfinished(self) -> Iterator[None]:
        """A resume from a save in the block starts with the running hook's `after_step`."""
        self.unfinished_hook = self._dispatcher.running
        try:
            yield
        finally:
            self._dispatcher.running, self.unfinished_hook = self.unfinished_hook, ""

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """Return this rank's state. A subclass may add entries, which are saved for each rank."""
        if self._is_inner():  # the outer trainer saves all that the two share
            return {"iteration": self.finished_iter}
        state = self._saved_state.build(
            self._step_context.components(), self.storage, _model_of(self)
        )
        return state | (
            {"_trainer": self._inner_trainer.state_dict()} if self._inner_trainer else {}
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state, even Detectron2's. Continue with `train(trainer.iter + 1, max_iter)`."""
        if self._is_inner() and self.resumed and "ranks" not in state_dict:
            return  # the outer trainer has loaded it
        steps = getattr(self, "accumulate_steps", 1)
        self._saved_state.load(state_dict, self._step_context.components(), _model_of(self), steps)
        self.resumed = True
        self._saved_state.restore_hooks(_model_of(self))
        if self._inner_trainer and not self._is_inner() and "_trainer" in state_dict:
            self._inner_trainer.load_state_dict(state_dict["_trainer"])

    def gather_state_dict(self) -> dict[str, Any]:
        """Return `state_dict()`, on rank 0 with the state of all ranks. All must call this."""
        self.storage.losses.share()
        state = self.state_dict()
        if self._is_inner():  # the checkpointer was given this one in place of the outer trainer
            state = TrainerBase.state_dict(self._outer_trainer() or self) | state
        return saved_state.gather_ranks(state, _model_of(self))

    def scatter_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Return a gathered state with this rank's values in the entries that a subclass added."""
        return saved_state.scatter_ranks(state_dict, _model_of(self))

    def _is_inner(self) -> bool:
        return self._outer_trainer() not in (self, None)


def _model_of(trainer: TrainerBase) -> nn.Module | None:
    """A subclass of `TrainerBase` need not have a model."""
    return getattr(trainer, "model", None)


def copied_losses(losses: Mapping[str, Any], prefix: str = "") -> Losses:
    """Return detached copies of `losses`, with `prefix` before each name."""
    copies = {prefix + name: detached_copy(torch.as_tensor(loss)) for name, loss in losses.items()}
    return copies | {TOTAL: copies[prefix + TOTAL]} if TOTAL in losses else copies
