"""Follows the parameters that are frozen or unfrozen during a run."""

import logging
from collections.abc import Callable

import torch
from torch import nn

from engine.parallel import unwrap_model
from engine.parallel.wrappers import plain_name
from engine.utils.errors import first_few

from .optimizer_state import OptimizerState

logger = logging.getLogger(__name__)


class Freezing:
    """Keeps the optimizers in line with `requires_grad`, and saves the flags that a run changed.

    Args:
        announce: called with the changed flags by name, before the step that first has them.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: OptimizerState,
        announce: Callable[[dict[str, bool]], None],
    ) -> None:
        self._model, self._optimizers, self._announce = unwrap_model(model), optimizers, announce
        self._changed: set[str] = set()
        self._original: dict[str, bool] = {}  # of those that were changed, for a rollback
        self._was_frozen: set[nn.Parameter] = set()
        self._has_started = False
        self._resumed_flags: dict[str, bool] = {}
        self._is_resumed = False
        self._list_parameters()

    def _list_parameters(self) -> None:
        named = self._model.named_parameters()
        self._named = {plain_name(self._model, name): parameter for name, parameter in named}
        self._parameters = list(self._named.values())
        self._flags = {name: p.requires_grad for name, p in self._named.items()}
        self._was_frozen |= {p for p in self._parameters if not p.requires_grad}
        self._handled: list[bool] | None = None

    def start(self) -> None:
        """Call this before the hooks' `before_train`.

        What a script changes before its first `train` is not saved, since it does so in each
        launch.
        """
        if self._has_started:
            self._changed |= self._new_flags().keys()
        self._has_started = True
        self._list_parameters()
        if self._is_resumed:
            self._resumed_flags, self._is_resumed = self.state_dict(), False

    def undo_repeated_changes(self) -> None:
        """Call this after `before_train`, in which a hook may freeze what it later unfroze."""
        flags, self._resumed_flags = self._resumed_flags, {}
        self._set(flags)

    def update(self) -> None:
        """Call this before each forward pass."""
        flags = [parameter.requires_grad for parameter in self._parameters]
        if flags != self._handled:
            self._handle_changes()
            self._handled = flags

    def _handle_changes(self) -> None:
        changes = self._new_flags()
        for is_trained, verb in ((True, "Unfrozen"), (False, "Frozen")):
            # A GAN's step may switch the same parameters back and forth.
            if new := [n for n in changes if changes[n] == is_trained and n not in self._changed]:
                logger.info("%s: %s.", verb, first_few(new))
        self._changed |= changes.keys()
        self._original = {name: self._flags[name] for name in changes} | self._original
        self._flags |= changes
        for name, is_trained in changes.items():
            parameter = self._named[name]
            if is_trained:  # a fused optimizer does not do this, and checkpoints rely on it
                torch.autograd.graph.increment_version(parameter)
            else:  # with a gradient, even of zeros, momentum and decay would still move it
                parameter.grad = None
                self._was_frozen.add(parameter)
        if changes:
            self._announce(changes)
        unfrozen = self._was_frozen & {p for p in self._parameters if p.requires_grad}
        self._was_frozen -= unfrozen
        untrained = self._optimizers.add_unfrozen(self._parameters) & unfrozen
        if untrained:
            logger.warning(
                "These parameters were unfrozen, but no optimizer has them, so they will not be "
                "trained: %s. Pass them to optimizer.add_param_group, or build the optimizer with "
                "all parameters.",
                first_few(name for name, p in self._named.items() if p in untrained),
            )

    def _new_flags(self) -> dict[str, bool]:
        flags = {name: p.requires_grad for name, p in self._named.items()}
        return {name: flag for name, flag in flags.items() if flag != self._flags[name]}

    def _set(self, flags: dict[str, bool]) -> None:
        for name, flag in flags.items():
            self._named[name].requires_grad_(flag)

    def state_dict(self) -> dict[str, bool]:
        changed = self._changed | (self._new_flags().keys() if self._has_started else set())
        return {name: p.requires_grad for name, p in self._named.items() if name in changed}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        self._list_parameters()
        flags = {name: flag for name, flag in state.items() if name in self._named}
        self._changed, self._is_resumed = set(flags), True
        self._original = {name: self._flags[name] for name in flags} | self._original
        flags = self._original | flags
        if different := [name for name, flag in flags.items() if flag != self._flags[name]]:
            logger.info("Restored requires_grad of %s.", first_few(different))
        self._set(flags)
        self._flags |= flags
