"""The points at which the loop and the step consult `engine.recovery`."""

from collections.abc import Callable
from typing import Any

import torch

from engine.data.feed import Feed
from engine.parallel.objective import Losses, Objective

ComputeGradients = Callable[[Objective, list[Any]], Losses]


class StepRecovery:
    """What a trainer does about a bad step. This base class does nothing. All ranks call each."""

    def watch(self, feed: Feed) -> None:
        """Called with each feed of training data, before it starts. It starts no collective."""

    def share_bad_samples(self) -> None:
        """Called once all ranks have read from a watched feed between two steps."""

    def start(self, trainer: Any) -> None:
        """Called once the trainer is ready for its first step. `trainer` is a weak reference."""

    def before_step(self) -> None:
        """Called after the hooks' `before_step`."""

    def after_load(self) -> None:
        """Called once all ranks have the step's micro-batches."""

    def compute_gradients(
        self, compute: ComputeGradients, objective: Objective, micro_batches: list[Any]
    ) -> Losses:
        """Return `compute(objective, micro_batches)`, or an equivalent of it."""
        return compute(objective, micro_batches)

    def should_skip(self, objective: Objective, losses: Losses) -> bool | torch.Tensor:
        """Return whether to leave out the update. A tensor leaves that to a fused optimizer."""
        return False

    def end_step(self) -> bool:
        """Called before the hooks' `after_step`. Returns False if the run was rolled back."""
        return True

    def on_exception(self, error: BaseException) -> None:
        """Called before the hooks' `on_exception`. It must start no collective."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state, which is the same on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
