"""What the loop does around each `run_step`, for the parts that a trainer has."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from engine.parallel.sparse import copy_sparse_gradients
from engine.protocols import Stateful
from engine.solver.freezing import Freezing

from .data_failure import LoadGuard
from .non_persistent import NonPersistentBuffers
from .step_start import StepStart
from .time_breakdown import TimeBreakdown


class StepContext:
    """The context of a trainer with no known model, data or optimizer. It adds nothing."""

    @contextmanager
    def training(self) -> Iterator[None]:
        """Enter this for all of training."""
        yield

    def prepare(self) -> None:
        """Do the setup that draws random numbers, before the saved ones are restored."""

    def open(self, before_step: Callable[[], None]) -> None:
        """Start a step, which includes calling `before_step`."""
        before_step()

    def run(self, run_step: Callable[[], Any]) -> Any:
        """Return `run_step()`."""
        return run_step()

    def close(self) -> None:
        """End a step, before `after_step`."""

    def log_time(self) -> None:
        """Say where the time went, after a training that did not fail."""

    def rewind(self, load: Callable[[], object]) -> None:
        """Call `load`, which loads an earlier state of the run, but leave the data where it is."""
        load()

    def components(self) -> dict[str, Stateful]:
        """Return the objects whose state a checkpoint holds, by name."""
        return {}


class ModelStepContext(StepContext):
    """The context of a `SimpleTrainer`, which `trainer` is a weak reference to."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._state, stopping = trainer, trainer._train_state, trainer._stopping
        self._start = StepStart(trainer, self._state, trainer._dispatcher)
        self.loading = LoadGuard(stopping, self._start)
        self.freezing = Freezing(trainer.model, trainer._optimizers, stopping.require_same_freezing)
        self.non_persistent = NonPersistentBuffers(trainer.model)
        self.time = TimeBreakdown(trainer._dispatcher, self.loading, stopping)
        self._keeps_data = self._has_stepped = False

    @contextmanager
    def training(self) -> Iterator[None]:
        self.freezing.start()
        self._has_stepped = False
        optimizers, workers = self._trainer._optimizers, self.loading.dead_workers
        with optimizers.training(), workers.postponed(), self._start.training():
            yield

    def prepare(self) -> None:
        trainer, feed = self._trainer, self._trainer._data_feed
        self.freezing.undo_repeated_changes()
        copy_sparse_gradients(trainer.model)
        trainer.strategy.warm_up(trainer.model)
        trainer.strategy.share_random_state()
        feed.start()
        trainer.ranks_share_epochs = feed.ends_epochs_together()
        steps = feed.steps_before_comparing()
        self._compares_at = None if steps is None else trainer.start_iter + steps
        self.time.start(trainer.strategy.sharded)

    def open(self, before_step: Callable[[], None]) -> None:
        trainer = self._trainer
        if self._state.iter == self._compares_at:
            self._compares_at = None  # a rollback may come to this iteration again
            trainer._data_feed.compare_ranks(trainer.strategy.mesh)
        self._start.record()
        before_step()
        trainer.strategy.share_random_state()
        self.freezing.update()
        trainer._modes.keep_eval_parts()
        trainer._data_feed.mark()
        trainer._recovery.before_step()

    def run(self, run_step: Callable[[], Any]) -> Any:
        return self.loading.run(run_step)

    def close(self) -> None:
        self._state.finished_epochs = self._trainer._data_feed.epoch
        self._has_stepped = True

    def log_time(self) -> None:
        if self._has_stepped:
            self.time.log()

    def rewind(self, load: Callable[[], object]) -> None:
        self._trainer._modes.reset()
        self._keeps_data = True
        try:
            load()
        finally:
            self._keeps_data = False

    def components(self) -> dict[str, Stateful]:
        trainer = self._trainer
        return {
            "requires_grad": self.freezing,
            "optimizers": trainer._optimizers,
            "precision": trainer.precision,
            "loss_names": trainer._loss_names,
            "modes": trainer._modes,
            **({} if self._keeps_data else {"data": trainer._data_feed}),
            "non_persistent": self.non_persistent,
            "recovery": trainer._recovery,
        }
