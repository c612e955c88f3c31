"""Undoing what happens between the end of one step and the next one's forward pass."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from engine.parallel.buffers import buffers_of
from engine.utils.random_state import snapshot_generators
from engine.utils.registry import is_built_in
from engine.utils.state_copy import StateCopy

from .dispatcher import HookDispatcher
from .hook_base import overrides
from .state import TrainState

logger = logging.getLogger(__name__)


class StepStart:
    """Records what `before_step` and the loader of a `SimpleTrainer` may change.

    The built-in hooks and loaders change little, so for them it records next to nothing.
    """

    def __init__(self, trainer: Any, state: TrainState, hooks: HookDispatcher) -> None:
        self._trainer, self._state, self._dispatcher = trainer, state, hooks
        self._has_own_step = False
        self._calls: object = None
        self._users_hooks: set[str] = set()
        self._copies: dict[str, StateCopy] = {}
        self._epoch = state.epoch
        self._groups: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._restore_generators: Callable[[], None] | None = None
        self._buffers: list[Any] = []
        self._buffer_versions: list[int] = []
        self._has_updated = False

    @contextmanager
    def training(self) -> Iterator[None]:
        """Enter this for all steps. A subclass's step may change the model before it loads data."""
        trainer = self._trainer
        methods = (
            trainer.run_step,
            trainer.before_step,
            (trainer._inner_trainer or trainer).run_step,
        )
        self._has_own_step = not all(map(is_built_in, methods))
        if not self._has_own_step:
            yield
            return
        self._buffers = [b for b in buffers_of(trainer.model).values() if not b.is_inference()]
        with register_optimizer_step_pre_hook(lambda *_: setattr(self, "_has_updated", True)):
            yield

    def record(self) -> None:
        """Call this before `before_step`."""
        if self._calls is not self._dispatcher.calls:
            self._find_hooks()
        self._epoch, self._restore_generators = self._state.epoch, None
        runs_users_code = self._has_own_step or self._users_hooks
        if runs_users_code or self._trainer._data_feed.needs_generators:
            self._restore_generators = snapshot_generators(())
        if runs_users_code:
            optimizers = [objective.optimizer for objective in self._trainer.objectives]
            self._groups = [(g, dict(g)) for each in optimizers for g in each.param_groups]
            self._has_updated, self._buffer_versions = False, self._versions()
            for each in self._copies.values():
                each.update()

    def is_past(self) -> bool:
        """Return whether the step has changed the model, which cannot be undone."""
        return self._has_updated or self._versions() != self._buffer_versions

    def restore(self) -> None:
        """Return to what `record` and the feed's `mark` have recorded."""
        trainer = self._trainer
        self._state.epoch = self._epoch
        if trainer.iter > trainer.start_iter:
            trainer.iter = trainer.storage.iter = trainer.finished_iter
        trainer._data_feed.rewind()
        for group, settings in self._groups:
            group.update(settings)
        for key, each in self._copies.items():
            if each.is_current:
                self._dispatcher.hooks[key].load_state_dict(each.state)
        unknown = [key for key, each in self._copies.items() if not each.is_current]
        if self._has_own_step and not is_built_in(trainer.state_dict):
            unknown.append(trainer.__class__.__name__)
        if unknown:
            logger.warning(
                "The state of %s is not copied before each step. If a step changes it before the "
                "data is loaded, the resume is not exact.",
                ", ".join(unknown),
            )
        if self._restore_generators:
            self._restore_generators()

    def _versions(self) -> list[int]:
        return [buffer._version for buffer in self._buffers]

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
