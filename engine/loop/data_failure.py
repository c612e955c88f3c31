"""Ending a run between two steps, where it can be saved, when a step's data fails to load.

The ranks exchange their stop flags right after they have loaded a step's data. A rank whose data
failed joins that exchange with its error, so no rank starts the forward pass. All then undo the
start of the step, and raise an error that has `agreed` set.
"""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

from engine import comm
from engine.data.dead_workers import DeadWorkers
from engine.data.failed_samples import note_sample_in_traceback
from engine.launcher.failure import OtherRankFailed
from engine.utils.notes import note_exhausted_resource
from engine.utils.signals import Interrupted

from .step_start import StepStart
from .stop import StopController


class LoadGuard:
    """The context in which a trainer's batches are loaded. It may be nested.

    Attributes:
        on_error: may add a note to an error that loading has raised.
        seconds: the time spent loading.
    """

    def __init__(self, stopping: StopController, start: StepStart) -> None:
        self.dead_workers = DeadWorkers()
        self.on_error: Callable[[BaseException], None] = lambda _: None
        self.seconds = self._entered_at = 0.0
        self._stopping, self._start = stopping, start
        self._depth = 0
        self._in_step = False
        self._error: BaseException | None = None  # the latest one that loading has raised
        self._others_wait = False  # for the outcome of this rank's load

    def run(self, run_step: Callable[[], Any]) -> Any:
        """Return `run_step()`. If its data fails to load, undo its start where that is possible."""
        self._in_step, self._depth = True, 0
        try:
            return run_step()
        except Exception as error:  # an override of `run_step` has had its chance to catch it
            is_load_error = error is self._error or error is self.dead_workers.raised
            if is_load_error and (self._others_wait or comm.get_world_size() == 1):
                self._stopping.poll(error)
                self._end_with(error)
            raise
        finally:
            self._in_step, self._others_wait, self._error = False, False, None

    def load_together(self, batches: Iterator[Any], count: int) -> list[Any]:
        """Return the next `count` batches. In a step, the first call waits for all ranks' data."""
        self._others_wait = self._in_step and not self._stopping.has_polled
        with self:
            loaded = [next(batches) for _ in range(count)]
        self._wait_for_others()
        return loaded

    def fail_together(self, error: BaseException | None) -> None:
        """Act as if loading had raised `error`, which some ranks have. All must call this."""
        if self._in_step:
            self._stopping.poll_again()
        self._others_wait = self._in_step
        with self:
            if error:
                raise error
        self._wait_for_others()

    def _wait_for_others(self) -> None:
        if self._others_wait:
            self._others_wait = False
            if failure := self._stopping.poll():
                self._end_with(OtherRankFailed(failure))

    def _end_with(self, error: Any) -> None:
        """All ranks get here, once one has failed."""
        if not any(comm.all_gather(self._start.is_past())):
            self._start.restore()
            if self._stopping.signal:  # it may have killed the loader's workers
                raise Interrupted(self._stopping.signal, agreed=True) from None
            error.agreed = True
        if isinstance(error, OtherRankFailed):
            raise error

    def __enter__(self) -> None:
        self.dead_workers.raise_if_any()
        if not self._depth:
            self._entered_at = perf_counter()
        self._depth += 1
        self.dead_workers.loading = True

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += perf_counter() - self._entered_at
        self.dead_workers.loading = self._depth > 0
        if error is not None:
            self._error = error
            note_sample_in_traceback(error)
            note_exhausted_resource(error)
            self.on_error(error)
