"""Finding the hook that saves the run, for the policies that return to its checkpoints."""

from typing import Any

from engine import comm
from engine.checkpoint import PeriodicCheckpointer


def saving_hook(trainer: Any) -> Any:
    """Return the trainer's `PeriodicCheckpointer` hook, or None unless every rank can use one."""
    hooks: list[Any] = [hook for hook in trainer.hooks if isinstance(hook, PeriodicCheckpointer)]
    hook = next((h for h in hooks if trainer.on_all_ranks(h) and h.run_checkpointer()), None)
    return hook if all(comm.all_gather(hook is not None)) else None
