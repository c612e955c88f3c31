"""Stopping all ranks after the same iteration, on a hook's request or on a signal.

Once in each step, the ranks exchange one flag: whether they wanted to stop when the previous step
ended. If a flag is set, they exchange the details, and that step is the last:

- After a request, the loop ends normally, with the final checkpoint and evaluation.
- After a signal, all ranks raise `Interrupted`, and the `PeriodicCheckpointer` hook saves in its
  `on_exception`.

The same flag announces data that has failed to load; see `data_failure.py`. It also announces
parameters that were frozen or unfrozen, since ranks that differ in that would hang.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import perf_counter

from engine import comm
from engine.launcher.failure import JobFailure, set_iteration
from engine.utils import InputError
from engine.utils.errors import first_few
from engine.utils.signals import Interrupted, stop_signals

from .exchange import Exchange, create_exchange
from .state import TrainState

logger = logging.getLogger(__name__)

Request = tuple[int, str]  # the last iteration to run, and the reason


def is_agreed(error: BaseException | None) -> bool:
    """Return whether all ranks raise between the same two steps, so that collectives still work."""
    return getattr(error, "agreed", False) is True


class StopController:
    """Decides which iteration is the last.

    Attributes:
        pending: this rank's request, which may not have reached the others yet. It is saved.
        last_iter: the iteration after which training ends, as agreed by all ranks.
        reason: the reason of the agreed request, if any.
        signal: the number of the signal that the ranks have agreed on, or 0.
        waited_seconds: the time spent exchanging flags, which includes the wait for other ranks.
    """

    def __init__(self, state: TrainState) -> None:
        self.pending: Request | None = None
        self.last_iter: float = math.inf
        self.reason: str | None = None
        self.signal = 0
        self.waited_seconds = 0.0
        self._state = state
        self._started = False
        self._flag: bool | None = None  # None once this step has sent it
        self._exchange: Exchange = bytes
        self._freezing: dict[str, bool] = {}

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Record stop signals during the block, which spans all of `train`, instead of raising.

        One that came too late to stop the training is raised at the block's end.
        """
        self._started = False
        with stop_signals.handled(), stop_signals.deferred():
            yield
            if stop_signals.received:
                raise Interrupted(stop_signals.received)

    def request(self, reason: str) -> None:
        """Ask to stop after the next iteration or, if no step has started, before the first."""
        state = self._state
        self.add_requests([(state.iter + 1 if self._started else state.finished_iter, reason)])

    def add_requests(self, requests: Iterable[Request | None]) -> None:
        """Keep the earliest of `requests` and the pending one."""
        self.pending = min(filter(None, [self.pending, *requests]), default=None)

    def require_same_freezing(self, changes: dict[str, bool]) -> None:
        """Make this step's `poll` check that all ranks made these changes of `requires_grad`."""
        self._freezing, self._flag = self._freezing | changes, True

    def start(self, max_iter: int) -> None:
        """Agree on what was requested before the first step. All ranks must call this."""
        self.last_iter, self.reason, self.signal = max_iter - 1, None, 0
        self._exchange = create_exchange(1)
        self._agree()
        self._flag, self._started = False, True

    @contextmanager
    def rewinding(self, max_iter: int) -> Iterator[None]:
        """Keep only the requests of the earlier state that the block loads. All must call this."""
        self.pending, self.last_iter, self.reason = None, max_iter - 1, None
        yield
        self._agree()

    def poll(self, error: BaseException | None = None) -> JobFailure | None:
        """Exchange the flags, unless this step has done so. All ranks must call this.

        Args:
            error: why this rank cannot run the step.

        Returns:
            The failure of the first rank that has an `error`.
        """
        flag, self._flag = self._flag, None
        if flag is None or not self.any_rank(flag or error is not None):
            return None
        return self._agree(error)

    def any_rank(self, flag: bool) -> bool:
        """Return whether any rank's `flag` is set. All ranks must call this, which is cheap."""
        started = perf_counter()
        flags = self._exchange(b"\1" if flag else b"\0")
        self.waited_seconds += perf_counter() - started
        return any(flags)

    def poll_again(self) -> None:
        """Allow one more `poll` in this step. All ranks must call this."""
        self._flag = bool(self._flag)

    @property
    def has_polled(self) -> bool:
        """Whether this step has exchanged the flags."""
        return self._flag is None

    def end_step(self) -> None:
        """Raise `Interrupted` if the ranks have agreed on a signal, or else set the next flag."""
        if self.signal and self._state.iter < self.last_iter:
            raise Interrupted(self.signal, agreed=True)
        self._flag = bool(self.pending or stop_signals.received)

    def _agree(self, error: BaseException | None = None) -> JobFailure | None:
        failure = None
        if error is not None:
            set_iteration(error, self._state.iter)
            failure = JobFailure.from_exception(error, comm.get_rank())
        by_rank = comm.all_gather((self.pending, stop_signals.received, failure, self._freezing))
        requests, signals, failures, changes = zip(*by_rank, strict=True)
        self._freezing = {}
        _require_same_freezing(changes)
        self.signal = max(signals)
        self.add_requests(requests)
        if self.pending and self.reason is None and self.pending[0] < self.last_iter:
            self.last_iter, self.reason = self.pending
            logger.info("Stopping after iteration %d: %s", *self.pending)
        return next(filter(None, failures), None)


def _require_same_freezing(by_rank: tuple[dict[str, bool], ...]) -> None:
    for rank, changes in enumerate(by_rank):
        if differing := sorted({name for name, _ in changes.items() ^ by_rank[0].items()}):
            raise InputError(
                f"Ranks 0 and {rank} differ in whether these parameters are frozen: "
                f"{first_few(differing)}. Register the hook that changes them on every rank."
            )
