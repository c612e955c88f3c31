"""Returning to a checkpoint from before a streak of skipped steps.

The weights, the optimizers, the schedule, the hooks and the iteration go back. The data and the
random numbers go on, so the run passes over the data between the checkpoint and the streak's end.
"""

import math
from typing import Any

import torch

from engine import comm
from engine.loop.period import Period
from engine.loop.step_recovery import StepRecovery
from engine.parallel.shards import local_part
from engine.parallel.strategy import norm_of
from engine.utils import InputError

from .incidents import Incidents
from .saving import saving_hook


class Rollback(StepRecovery):
    """Keeps the checkpoints that a rollback may need, and returns to one.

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
        if not (hook := saving_hook(trainer)):
            raise InputError(
                "RECOVERY.ROLLBACKS needs a PeriodicCheckpointer on every rank, with a "
                "DetectionCheckpointer that has a folder and saves the trainer. Set OUTPUT_DIR."
            )
        if trainer._own_loop.is_running:
            raise InputError(
                "RECOVERY.ROLLBACKS needs the trainer's own train method. Set it to 0."
            )
        self._trainer, self._hook = trainer, hook
        # Hooks save when a period of theirs ends, such as before an evaluation.
        shared = filter(trainer.on_all_ranks, trainer.hooks)
        periods = {v for hook in shared for v in vars(hook).values() if isinstance(v, Period)}
        self._periods = periods.union(*comm.all_gather(periods))
        if not self._candidates:
            self._candidates = comm.broadcast(hook.kept_iterations())
        hook.protected = self._candidates
        if not self._candidates:
            self._candidates.append(trainer.finished_iter)
            hook.save_as_latest()

    def may_save(self) -> bool:
        """Return whether a hook may save at the end of this step."""
        trainer = self._trainer
        return trainer.is_last_step or any(period.is_due(trainer) for period in self._periods)

    def has_finite_weights(self) -> bool:
        trained = (local_part(p) for p in self._trainer.model.parameters() if p.requires_grad)
        largest = [norm_of(each.detach(), math.inf).cpu() for each in trained if not each.is_meta]
        return all(comm.all_gather(all(map(torch.isfinite, largest))))

    def update_candidates(self, first_in_doubt: int) -> None:
        """Add the checkpoint that this step saves, and release those that no rollback can need."""
        if self._hook.is_due():
            self._candidates.append(self._trainer.iter)
            del self._candidates[: self._candidates.index(self._choose(first_in_doubt))]

    def _choose(self, first_bad: int) -> int:
        early = [each for each in self._candidates if each + self._margin < first_bad]
        return max(early, default=self._candidates[0])

    def roll_back(self, first_bad: int, cause: str) -> None:
        trainer, incidents = self._trainer, self._incidents
        iteration, target = trainer.iter, self._choose(first_bad)
        del self._candidates[self._candidates.index(target) + 1 :]
        self.is_loading = True
        trainer._rewind(lambda: self._hook.return_to(target))
        self.is_loading = False
        place = f"the checkpoint of iteration {target}" if target >= 0 else "its start"
        incidents.add(
            *(iteration, "rollback", "rollback"),
            f"{cause}, so the run returns to {place}, and passes over the data of iterations "
            f"{target + 1} to {iteration}.",
            checkpoint=target,
        )
        self._hook.save_as_latest()

    def state_dict(self) -> dict[str, Any]:
        return {"candidates": list(self._candidates)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._candidates = list(state.get("candidates", ()))
