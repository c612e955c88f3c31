"""Returning to a checkpoint from before a streak of skipped steps.

The weights, the optimizers, the schedule, the hooks and the iteration go back. The data and the
random numbers go on, so the run passes over the data between the checkpoint and the streak's end.
"""

import logging
from typing import Any

from engine import comm
from engine.checkpoint.writer import non_finite_weight
from engine.loop.period import Period
from engine.loop.step_recovery import StepRecovery
from engine.parallel.shards import is_shard
from engine.utils import InputError
from engine.utils.errors import RunError

from .incidents import Incidents
from .saving import saving_hook

logger = logging.getLogger(__name__)


class Rollback(StepRecovery):
    """Keeps the checkpoints that a rollback may need, and returns to one.

    It keeps them with a `limit` of 0 too, since a run that has stopped may resume with another.

    Args:
        limit: how often the run may roll back.
        margin: how many steps must lie between the checkpoint and the first skipped one. The
            update that did the damage was applied, so it is earlier than that step.

    Attributes:
        is_loading: the state that is being loaded is that of a rollback, not of a resume.
    """

    def __init__(self, incidents: Incidents, limit: int, margin: int) -> None:
        self.is_loading = False
        self._incidents, self._limit, self._margin = incidents, limit, margin
        # The iterations of periodic checkpoints. Those of signals differ from launch to launch.
        self._candidates: list[int] = []

    @property
    def is_left(self) -> bool:
        return len(self._incidents.of_kind("rollback")) < self._limit

    def start(self, trainer: Any) -> None:
        self._trainer, self._hook = trainer, saving_hook(trainer)
        if self._limit:
            self._require_support()
        if not self._hook:
            return
        # Hooks save when a period of theirs ends, such as before an evaluation.
        shared = filter(trainer.on_all_ranks, trainer.hooks)
        periods = {v for hook in shared for v in vars(hook).values() if isinstance(v, Period)}
        self._periods = periods.union(*comm.all_gather(periods))
        self._candidates = self._candidates or comm.broadcast(self._hook.kept_iterations())
        self._hook.protected = self._candidates
        self._keeps_all = not comm.broadcast(self._hook.max_to_keep)
        if self._limit and not self._candidates:
            self._candidates.append(trainer.finished_iter)
            self._hook.save_as_latest()

    def _require_support(self) -> None:
        if not self._hook:
            raise InputError(
                "RECOVERY.ROLLBACKS needs a PeriodicCheckpointer on every rank, with a "
                "DetectionCheckpointer that has a folder and saves the trainer. Set OUTPUT_DIR."
            )
        if self._trainer._own_loop.is_running:
            raise InputError("RECOVERY.ROLLBACKS needs the trainer's own train. Set it to 0.")

    def may_save(self) -> bool:
        """Return whether a hook may save at the end of this step."""
        trainer = self._trainer
        return trainer.is_last_step or any(period.is_due(trainer) for period in self._periods)

    def can_save_weights(self) -> bool:
        model = self._trainer.model
        state = self._trainer.strategy.model_state(model)
        own = {name: each["values"] if is_shard(each) else each for name, each in state.items()}
        return not any(comm.all_gather(non_finite_weight(model, own.items())))

    def update_candidates(self, first_in_doubt: int) -> None:
        """Add the checkpoint that this step saves, and release those that no rollback needs."""
        if self._hook and self._hook.is_due():
            self._candidates.append(self._trainer.iter)
            if not self._keeps_all:
                del self._candidates[: self._candidates.index(self._choose(first_in_doubt))]

    def _choose(self, first_bad: int) -> int:
        early = [each for each in self._candidates if each + self._margin < first_bad]
        return max(early, default=self._candidates[0])

    def roll_back(self, first_bad: int, cause: str) -> None:
        iteration, target = self._trainer.iter, self._choose_readable(first_bad, cause)
        del self._candidates[self._candidates.index(target) + 1 :]
        self.is_loading = True
        self._trainer._rewind(lambda: self._hook.return_to(target))
        self.is_loading = False
        place = f"the checkpoint of iteration {target}" if target >= 0 else "its start"
        self._incidents.add(
            *(iteration, "rollback", "rollback"),
            f"{cause}, so the run returns to {place}, and passes over the data of iterations "
            f"{target + 1} to {iteration}.",
            checkpoint=target,
        )
        self._hook.save_as_latest()

    def _choose_readable(self, first_bad: int, cause: str) -> int:
        while self._candidates:
            target = self._choose(first_bad)
            if not (fault := self._hook.fault_of(target)):
                return target
            logger.warning("The run cannot roll back to iteration %d: %s", target, fault)
            del self._candidates[self._candidates.index(target) :]
        raise RunError(f"{cause}, and no checkpoint from before that can be read.")

    def state_dict(self) -> dict[str, Any]:
        return {"candidates": list(self._candidates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._candidates = list(state.get("candidates", ()))
