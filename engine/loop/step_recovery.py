"""The points at which the loop and the step consult `engine.recovery`."""

from typing import Any

import torch

from engine.data.feed import Feed
from engine.parallel.objective import Losses, Objective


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

    def compute_gradients(self, trainer: Any, micro_batches: list[Any]) -> Losses:
        """Run the forward and backward passes of `trainer.objective`, and return its losses."""
        return trainer.strategy.forward_backward(
            trainer.objective, micro_batches, trainer.precision
        )

    def should_skip(self, objective: Objective, losses: Losses) -> bool | torch.Tensor:
        """Return whether to leave out the update. A tensor leaves that to a fused optimizer."""
        return False

    def end_step(self, reads_device: bool) -> bool:
        """Called before the hooks' `after_step`. Returns False if the run was rolled back.

        Args:
            reads_device: this step has waited for the device anyway, to read the losses.
        """
        return True

    def skipped_iterations(self) -> set[int]:
        """Return those whose update was left out. One rank may call this alone."""
        return set()

    def on_exception(self, error: BaseException) -> None:
        """Called before the hooks' `on_exception`. It must start no collective."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state, which is the same on all ranks."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
