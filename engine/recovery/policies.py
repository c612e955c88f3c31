"""`Recovery`, which applies the policies that a run has asked for."""

import logging
import os
from typing import Any, NoReturn

import torch

from engine.data.feed import Feed
from engine.loop.step_recovery import StepRecovery
from engine.memory.out_of_memory import allocator_error
from engine.parallel.objective import Losses, Objective
from engine.protocols import Stateful
from engine.utils import InputError
from engine.utils.errors import NonFiniteError, RunError
from engine.utils.notes import add_note

from .bad_samples import BadSamples, suggest_key
from .explain.command import explain_command
from .incidents import Incidents
from .machines import record_machine_changes
from .out_of_memory import Splitting
from .rollback import Rollback
from .skipping import Skipping, Streak

logger = logging.getLogger(__name__)

# A run that ends after this many skips in a row is taken to have damaged weights.
_SKIPS_AT_THE_END = 3


class Recovery(StepRecovery):
    """What a `SimpleTrainer` does about bad steps. The arguments are the `RECOVERY` keys.

    Args:
        output_dir: where `incidents.json` is written; nowhere if it is empty.

    Attributes:
        incidents: its `records` are the lines of that file.
    """

    def __init__(
        self,
        output_dir: str = "",
        *,
        non_finite: str = "stop",
        spike_sigmas: float = 0.0,
        max_skips: int = 20,
        rollbacks: int = 0,
        bad_samples: int = 0,
        out_of_memory: str = "stop",
    ) -> None:
        if non_finite not in ("stop", "skip") or out_of_memory not in ("stop", "split"):
            raise InputError("non_finite must be stop or skip, and out_of_memory stop or split.")
        skips = non_finite == "skip" or spike_sigmas > 0
        if rollbacks and not skips:
            raise InputError(
                "RECOVERY.ROLLBACKS acts after skipped steps, and none would be skipped. Set "
                "RECOVERY.NON_FINITE skip or RECOVERY.SPIKE_SIGMAS too."
            )
        self.incidents = incidents = Incidents(os.fspath(output_dir))
        limits = non_finite == "skip", spike_sigmas, max_skips
        self._skipping = Skipping(incidents, *limits) if skips else None
        self._rollback = Rollback(incidents, rollbacks, margin=max_skips) if skips else None
        self._splitting = Splitting(incidents) if out_of_memory == "split" else None
        replacing = BadSamples(incidents, bad_samples) if bad_samples else None
        asked = replacing, self._skipping, self._rollback, self._splitting
        self._policies: list[StepRecovery] = [policy for policy in asked if policy]
        self._replaces = bool(replacing)
        self._trainer: Any = None
        self._is_bypassed = False

    def watch(self, feed: Feed) -> None:
        for policy in self._policies:
            policy.watch(feed)

    def start(self, trainer: Any) -> None:
        self._trainer, self._is_bypassed = trainer, bool(self._skipping or self._splitting)
        self.incidents.rewrite_file(create=bool(self._policies))
        record_machine_changes(self.incidents, trainer.start_iter)
        for policy in self._policies:
            policy.start(trainer)
        if not self._replaces:
            trainer._step_context.loading.on_error = lambda error: suggest_key(trainer, error)

    def before_step(self) -> None:
        for policy in self._policies:
            policy.before_step()

    def after_load(self) -> None:
        for policy in self._policies:
            policy.after_load()

    def share_bad_samples(self) -> None:
        for policy in self._policies:
            policy.share_bad_samples()

    def compute_gradients(self, trainer: Any, micro_batches: list[Any]) -> Losses:
        self._is_bypassed = False
        if self._splitting and self._trainer:
            return self._splitting.compute_gradients(trainer, micro_batches)
        try:
            return super().compute_gradients(trainer, micro_batches)
        except Exception as error:
            if allocator_error(error):
                add_note(error, "RECOVERY.OUT_OF_MEMORY split would cut the step into parts.")
            raise

    def should_skip(self, objective: Objective, losses: Losses) -> bool | torch.Tensor:
        if self._skipping and self._trainer:
            return self._skipping.should_skip(objective, losses)
        return False

    def end_step(self, reads_device: bool) -> bool:
        if self._is_bypassed:
            self._refuse_own_step()
        for policy in self._policies:
            policy.end_step(reads_device)
        if self._skipping and self._rollback:
            return self._keeps_step(self._skipping, self._rollback, reads_device)
        return True

    def _keeps_step(self, skipping: Skipping, rollback: Rollback, reads_device: bool) -> bool:
        """Roll back or stop if skipping has not helped."""
        may_save = rollback.is_left and rollback.may_save()
        # A save reads the decisions too, but acting on them then would depend on signals.
        if reads_device or may_save or skipping.is_on_host:
            skipping.read()
            if streak := skipping.failed or self._streak_at_the_end(skipping, rollback):
                cause = str(streak)
                if not rollback.is_left:
                    self._stop(streak, cause)
                rollback.roll_back(streak.first, cause)
                return False
        if may_save and not rollback.can_save_weights():
            rollback.roll_back(skipping.first_in_doubt(), "The weights are not finite")
            return False
        rollback.update_candidates(skipping.first_in_doubt())
        return True

    def _streak_at_the_end(self, skipping: Skipping, rollback: Rollback) -> Streak | None:
        if not (self._trainer.is_last_step and (streak := skipping.longest_streak())):
            return None
        can_resume = self._trainer.stop_reason is not None
        if streak.length >= _SKIPS_AT_THE_END and (rollback.is_left or not can_resume):
            return streak
        logger.warning(
            "No step from iteration %d on was applied, so the last update may have damaged the "
            "weights.",
            streak.first,
        )
        return None

    def _stop(self, streak: Streak, cause: str) -> NoReturn:
        self.incidents.add(self._trainer.iter, streak.kind, "stop", f"{cause}, so the run stops.")
        error = RunError(f"{cause}.")
        _advise(error, streak.first, self._one_more_rollback())
        raise error

    def _one_more_rollback(self) -> str:
        done = len(self.incidents.of_kind("rollback"))
        return f"RECOVERY.ROLLBACKS {done + 1} would return to a checkpoint"

    def skipped_iterations(self) -> set[int]:
        self.incidents.add_pending()
        skipped: set[int] = set()
        for record in self.incidents.records:
            if record["action"] == "skip":
                skipped.add(record["iteration"])
            elif record["action"] == "rollback":
                skipped = {each for each in skipped if each <= record["checkpoint"]}
        return skipped

    def _refuse_own_step(self) -> None:
        if any((self._trainer.iter + 1) % each.period == 0 for each in self._trainer.objectives):
            raise InputError(
                "The RECOVERY keys NON_FINITE, SPIKE_SIGMAS and OUT_OF_MEMORY act inside "
                "SimpleTrainer.run_step, which this trainer's own run_step does not call. Call "
                "super().run_step(), or leave them at their defaults."
            )

    def on_exception(self, error: BaseException) -> None:
        if not (isinstance(error, NonFiniteError) and self._trainer):
            return
        iteration = self._trainer.finished_iter if error.iteration is None else error.iteration
        self.incidents.add(iteration, "non_finite", "stop", str(error), **error.details)
        if self._skipping and not error.details:  # it is about the weights
            _advise(error, iteration, self._one_more_rollback())
        else:
            _advise(error, iteration, "RECOVERY.NON_FINITE skip would leave out such a step")

    def _parts(self) -> dict[str, Stateful]:
        parts = {
            "skipping": self._skipping,
            "rollback": self._rollback,
            "incidents": self.incidents,
        }
        return {name: part for name, part in parts.items() if part}

    def state_dict(self) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self._parts().items()}
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._skipping and self._rollback and self._rollback.is_loading:
            return self._skipping.load_state_dict(state.get("skipping", {}) | {"streaks": {}})
        for name, part in self._parts().items():
            part.load_state_dict(state.get(name, {}))


def _advise(error: BaseException, iteration: int, remedy: str) -> None:
    add_note(error, f"{remedy}, and carry on.")
    if command := explain_command(iteration):
        add_note(error, f"To find the samples and the layer at fault, run:\n    {command}")
