"""Following a trainer's steps up to the one to explain."""

import math
from collections.abc import Callable
from typing import Any

from engine import comm
from engine.data.failed_samples import file_of
from engine.parallel.objective import Losses
from engine.parallel.wrappers import named_parameters
from engine.utils import InputError

from .contributions import find_largest_layers, find_largest_samples
from .non_finite import find_offenders, has_failed
from .probes import Loss, Probes
from .tracing import non_finite_modules

Findings = dict[str, Any]


def own_step_error() -> InputError:
    return InputError(
        "--explain can only replay the steps of SimpleTrainer.run_step or DefaultTrainer.run_step, "
        "and this script makes its own. The run is unchanged."
    )


class Replay:
    """Wraps the trainer's step, and calls `conclude(findings, loss)` after step `iteration`.

    Args:
        objective: the one to explain, if the step has several and all are finite.
        skips: the run skips a step that is not finite, so that cannot be what spoils the weights.

    Attributes:
        has_started: the trainer has computed gradients, so the script makes no steps of its own.
    """

    def __init__(
        self,
        trainer: Any,
        iteration: int,
        objective: str,
        skips: bool,
        conclude: Callable[[Findings, float], None],
    ) -> None:
        if not hasattr(stepper := trainer._inner_trainer or trainer, "_compute_gradients"):
            raise own_step_error()
        self.has_started = False
        self._trainer, self._iteration, self._objective = stepper, iteration, objective
        self._has_scaler = bool(stepper.precision.scaler and stepper.precision.scaler.is_enabled())
        self._skips, self._conclude = skips or self._has_scaler, conclude
        self._losses: dict[str, Loss] = {}  # of this step, by objective, as are the findings
        self._findings: dict[str, Findings] = {}
        self._cause: Findings = {}  # of weights that are no longer finite
        context = trainer._step_context  # a subclass's own loop goes through it too
        self._open, context.open = context.open, self._open_step
        self._close, context.close = context.close, self._close_step
        self._compute, stepper._compute_gradients = stepper._compute_gradients, self._watch_passes

    def _open_step(self, before_step: Callable[[], None]) -> None:
        self._open(before_step)
        self._losses, self._findings, self._trainer._data_feed.taken_indices = {}, {}, []

    def _close_step(self) -> None:
        self._close()
        trainer = self._trainer
        findings = max(self._findings.values(), key=self._importance, default={})
        weights = named_parameters(trainer.model).items()
        spoiled = non_finite_modules({name: p for name, p in weights if p.requires_grad})
        if spoiled and not self._cause:
            in_update = {"iteration": trainer.iter, "module": spoiled[0], "phase": "update"}
            self._cause = findings if findings.get("phase") else findings | in_update
        if trainer.iter == self._iteration:
            if not self._losses:
                raise own_step_error()
            total = sum(loss.mean for loss in self._losses.values())
            loss = self._losses[self._objective].mean if self._objective in self._losses else total
            self._conclude(self._with_files(self._cause or findings), loss)
        if trainer.is_last_step:
            raise InputError(
                f"Cannot explain iteration {self._iteration}: the replay stops after iteration "
                f"{trainer.iter}, because {trainer.stop_reason}"
            )

    def _with_files(self, findings: Findings) -> Findings:
        """The rank that had a sample looks it up, since ranks may have different data sets."""
        dataset = getattr(self._trainer.data_loader, "dataset", None)
        for each in findings.get("offenders", ()):
            own = file_of(dataset, each["sample"]) if each["rank"] == comm.get_rank() else None
            each["file"] = comm.broadcast(own, each["rank"])
        return findings

    def _importance(self, findings: Findings) -> int:
        """Of several objectives, explain the first to fail, that of the incident, or the first."""
        return 2 if findings.get("phase") else findings["objective"] == self._objective

    def _watch_passes(self, micro_batches: list[Any]) -> Losses:
        self.has_started = True
        trainer, name = self._trainer, self._trainer.objective.name
        if name in self._losses:  # LBFGS computes them again within its step
            return self._compute(micro_batches)
        probes = Probes(trainer, self._compute, micro_batches)
        losses = self._compute(micro_batches)
        loss = self._losses[name] = Loss.of(losses)
        # An update with a gradient that is not finite shows only in a later step's loss.
        is_asked, failed = trainer.iter == self._iteration, has_failed(probes, loss)
        if not self._cause and (is_asked or (failed and not self._skips)):
            findings = self._examine(probes, loss, failed)
            self._findings[name] = {"iteration": trainer.iter, "objective": name} | findings
        return losses

    def _examine(self, probes: Probes, loss: Loss, failed: bool) -> Findings:
        ranks = [rank for rank, own in enumerate(loss.by_rank) if not math.isfinite(own)]
        layers, rank = find_largest_layers(probes), ranks[0] if ranks else None
        with probes.isolated():
            if not failed:
                return layers | find_largest_samples(probes)
            if found := find_offenders(probes):
                return found
            if self._has_scaler and not ranks:
                note = "The loss scale made the gradient overflow. The scaler skips such a step."
                return layers | find_largest_samples(probes) | {"notes": [note]}
        note = "The fault did not recur when the step's micro-batches ran again, one by one."
        return {"rank": rank, "phase": "forward" if ranks else "backward", "notes": [note]}
