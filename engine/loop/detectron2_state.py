"""Loads the state dict of one of Detectron2's trainers.

::

    iteration, hooks         in all of them; the hooks' states are under their classes' names
    optimizer, grad_scaler   in a SimpleTrainer's
    _trainer                 in a DefaultTrainer's after release 0.6: a SimpleTrainer's state
"""

import logging
from collections.abc import Mapping
from typing import Any

from engine.checkpoint.serialization import from_plain

from .state import TrainState

logger = logging.getLogger(__name__)


def is_from_detectron2(state_dict: Mapping[str, Any]) -> bool:
    return "ranks" not in state_dict and isinstance(state_dict.get("iteration"), int)


def load_detectron2_state(
    state_dict: Mapping[str, Any], state: TrainState, components: Mapping[str, Any], steps: int
) -> dict[str, Any]:
    """Load what it holds, and return the hooks' states by key.

    Args:
        steps: the number of batches that each update takes.
    """
    saved = from_plain({**state_dict.get("_trainer", {}), **state_dict})
    state.iter, state.step_finished = saved["iteration"], True
    lacking = "random state or position in the data"
    if components:
        components["precision"].load_state_dict(saved.get("grad_scaler", {}))
        components["data"].pass_over((saved["iteration"] + 1) * steps)
        state.finished_epochs = components["data"].epoch
        if "optimizer" in saved:
            components["optimizers"].load_plain(saved["optimizer"])
        else:
            lacking = f"optimizer state, {lacking}"
    logger.warning("Detectron2 wrote this trainer's state, which has no %s.", lacking)
    return {name.rpartition(".")[2]: each for name, each in saved.get("hooks", {}).items()}
