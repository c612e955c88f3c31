"""Ending a run between two steps, where it can be saved, when a step's data fails to load.

The ranks exchange their stop flags right after they have loaded a step's data. A rank whose data
failed joins that exchange with its error, so no rank starts the forward pass. All then undo what
`before_step` and the loading have changed, and raise an error that has `agreed` set.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from engine import comm
from engine.data.dead_workers import DeadWorkers
from engine.data.failed_samples import note_sample_in_traceback
from engine.data.feed import Feed
from engine.launcher.failure import OtherRankFailed
from engine.utils.notes import note_exhausted_resource
from engine.utils.random_state import snapshot_generators
from engine.utils.registry import is_built_in
from engine.utils.signals import Interrupted, stop_signals
from engine.utils.state_copy import StateCopy

from .dispatcher import HookDispatcher
from .hook_base import overrides
from .state import TrainState
from .stop import StopController

logger = logging.getLogger(__name__)


class LoadGuard:
    """The context in which a step loads its data. Only the first one in each step counts.

    It may be nested, so that several micro-batches count as one load.
    """

    def __init__(self, stopping: StopController) -> None:
        self._dead_workers = DeadWorkers()
        self._stopping = stopping
        self._depth = 0
        self._awaits_data = False
        self._error: BaseException | None = None
        self._loads_first: bool | None = None

    def training(self) -> AbstractContextManager[None]:
        """Return the context of all steps. The first one shows whether steps load data first."""
        self._loads_first = None
        return self._dead_workers.postponed()

    def run(self, run_step: Callable[[], Any]) -> Any:
        """Return `run_step()`. If its data fails to load on any rank, raise on all of them."""
        self._awaits_data, self._depth = True, 0
        try:
            return self._run_first(run_step) if self._loads_first is None else run_step()
        except Exception as error:  # an override of `run_step` has had its chance to catch it
            if self._awaits_data and error in (self._error, self._dead_workers.raised):
                self._agree_on(error)
            raise
        finally:
            self._awaits_data, self._error = False, None

    def _run_first(self, run_step: Callable[[], Any]) -> Any:
        """A subclass's step may load on some ranks only, or after it has made an update."""
        updated_first: list[bool] = []
        with register_optimizer_step_pre_hook(lambda *_: updated_first.append(self._awaits_data)):
            result = run_step()
        self._loads_first = all(comm.all_gather(not (self._awaits_data or any(updated_first))))
        return result

    def __enter__(self) -> None:
        self._dead_workers.raise_if_any()
        self._depth += 1
        self._dead_workers.loading = True

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._depth -= 1
        if self._depth:
            return
        self._dead_workers.loading = False
        if error is not None:
            self._error = error
            note_sample_in_traceback(error)
            note_exhausted_resource(error)
        elif self._awaits_data:
            self._awaits_data = False
            if self._loads_first and (failure := self._stopping.poll()):
                raise OtherRankFailed(failure)

    def _agree_on(self, error: Any) -> None:
        if self._loads_first:
            self._stopping.poll(error)
            error.agreed = True
        elif self._loads_first is None and stop_signals.received:
            raise Interrupted(stop_signals.received)  # it has killed the loader's workers


class StepStart:
    """What may change between the end of one step and the next one's forward pass."""

    def __init__(self, state: TrainState, hooks: HookDispatcher) -> None:
        self._state, self._dispatcher = state, hooks
        self._calls: object = None
        self._users_hooks: set[str] = set()
        self._copies: dict[str, StateCopy] = {}
        self._epoch = state.epoch
        self._restore_generators: Callable[[], None] | None = None

    def record(self, may_draw: bool) -> None:
        """Call this before `before_step`. `may_draw`: other code may use random numbers too."""
        if self._calls is not self._dispatcher.calls:
            self._find_hooks()
        self._epoch = self._state.epoch
        needed = may_draw or self._users_hooks
        self._restore_generators = snapshot_generators(()) if needed else None
        for each in self._copies.values():
            each.update()

    def restore(self, feed: Feed) -> None:
        """Return to what `record` and `feed.mark` have recorded."""
        self._state.epoch = self._epoch
        feed.rewind()
        for key, each in self._copies.items():
            if each.is_current:
                self._dispatcher.hooks[key].load_state_dict(each.state)
            else:
                logger.warning(
                    "The state of %s is too large to copy before each step. If its before_step "
                    "changes that state, the resume is not exact.",
                    key,
                )
        if self._restore_generators:
            self._restore_generators()

    def _find_hooks(self) -> None:
        """The built-in hooks change nothing that is saved, unless they were given a function."""
        self._calls, hooks = self._dispatcher.calls, self._dispatcher.hooks
        self._users_hooks = {
            key
            for key, hook in hooks.items()
            for event in ("before_epoch", "before_step")
            if overrides(hook, event) and (event in vars(hook) or not is_built_in(type(hook)))
        }
        stateful = [key for key in self._users_hooks if overrides(hooks[key], "state_dict")]
        self._copies = {key: StateCopy(hooks[key].state_dict) for key in stateful}
