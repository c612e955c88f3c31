"""Doing the work of `TrainerBase.train` for a subclass that has a loop of its own.

Such a loop sets `max_iter` and `iter`, and calls the events itself::

    self.before_train()
    for self.iter in range(self.start_iter, self.max_iter):
        self.before_step()
        self.run_step()
        self.after_step()
    self.after_train()

Each event then also does what `train` does around it, so the run saves, stops and resumes alike.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

Trainer = TypeVar("Trainer")
Event = Callable[[], None]


def loop_event(method: Callable[[Trainer], None]) -> Callable[[Trainer], None]:
    """Decorate an event of `TrainerBase`, to pass a call from an own loop through `OwnLoop`."""

    @functools.wraps(method)
    def call(trainer: Any) -> None:
        loop = trainer._own_loop
        if loop.is_suspended:
            return method(trainer)
        with loop.suspended():
            getattr(loop, method.__name__)(functools.partial(method, trainer))

    return call


class OwnLoop:
    """Follows a subclass's loop, from its `before_train` to its `after_train`.

    Attributes:
        is_suspended: the events are being called by Hookline, so they only run the hooks.
    """

    def __init__(self, trainer: Any) -> None:
        self.is_suspended = False
        self._trainer = trainer
        self._context: ExitStack | None = None
        self._has_exited = False
        self._earlier_error: BaseException | None = None

    @property
    def is_running(self) -> bool:
        return self._context is not None

    @contextmanager
    def suspended(self) -> Iterator[None]:
        before, self.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self.is_suspended = before

    def before_train(self, event: Event) -> None:
        trainer = self._trainer
        if self._context:  # an earlier loop had no `after_train`
            self._context.close()
        self._has_exited, self._earlier_error = False, sys.exc_info()[1]
        if not (trainer.max_iter or trainer.resumed):  # the events may be called just to try hooks
            self._context = None
            return event()
        given = trainer.start_iter, trainer.iter  # the loop may start from either
        trainer.start_iter = max(trainer.start_iter, trainer.finished_iter + 1)
        self._context = ExitStack()
        self._context.enter_context(trainer._training_context())
        with self._ending_on_exit():
            trainer._begin(event, trainer.max_iter or sys.maxsize)
        trainer._go_to_iteration(trainer.start_iter)
        trainer.start_iter, trainer.iter = given

    def before_step(self, event: Event) -> None:
        trainer = self._trainer
        if not self._context:
            trainer.storage.iter = trainer.iter
            return event()
        if trainer.stop_reason and trainer.iter > trainer._stopping.last_iter:
            self._exit(None)
            raise SystemExit(0)  # nothing else can end another's loop
        trainer._open_step(trainer.iter, event)

    def after_step(self, event: Event) -> None:
        if not self._context:
            self._trainer._train_state.step_finished = True
            return event()
        with self._ending_on_exit():
            self._trainer._close_step(None, event)

    def after_train(self, event: Event) -> None:
        if self._context:
            error = sys.exc_info()[1]  # the loop calls this in a `finally` block
            self._end(None if error is self._earlier_error else error, event)
        elif not self._has_exited:
            event()

    @contextmanager
    def _ending_on_exit(self) -> Iterator[None]:
        """Save on a signal, even if the loop has no `finally` block."""
        try:
            yield
        except SystemExit as error:
            self._exit(error)
            raise

    def _exit(self, error: BaseException | None) -> None:
        self._has_exited = True
        self._end(error, self._trainer._run_after_train)

    def _end(self, error: BaseException | None, after_train: Event) -> None:
        context, self._context = self._context, None
        with context or ExitStack():
            try:
                if error is None:
                    self._trainer._leave_loop()
                else:
                    self._trainer.on_exception(error)
            finally:
                after_train()
