"""Skipping a step whose loss or gradient is not finite, or is a spike.

The ranks exchange their losses and gradient norms, and each makes the same decision from them. The
decision is a tensor, which a fused optimizer follows on the device. The host reads the decisions
later, with the losses, and only then records the incidents.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from engine import comm
from engine.loop.exchange import create_exchange
from engine.loop.step_recovery import StepRecovery
from engine.parallel.objective import Losses, Objective, total_of
from engine.parallel.optimizer_state import parameters_of
from engine.parallel.weighting import weight_of
from engine.utils.errors import NonFiniteError

from .buffer_copy import BufferCopy
from .incidents import Incidents
from .spikes import RecentValues


class Streak(NamedTuple):
    """Steps that were skipped in a row. `kind` is that of the first one's incident."""

    first: int
    length: int
    kind: str

    def __str__(self) -> str:
        return f"{self.length} steps in a row were skipped, from iteration {self.first}"


class _Decision(NamedTuple):
    skipped: float
    loss: float
    grad_norm: float
    rank: float  # the one with the largest loss


class Skipping(StepRecovery):
    """Decides which updates are left out, and records them.

    Args:
        non_finite: False leaves only spikes to be skipped, and makes a NaN stop the run.

    Attributes:
        failed: the streak that has reached `max_skips`, if any.
        is_on_host: the decisions are made on the CPU, so `read` waits for no device.
    """

    def __init__(
        self, incidents: Incidents, non_finite: bool, spike_sigmas: float, max_skips: int
    ) -> None:
        self.failed: Streak | None = None
        self.is_on_host = False
        self._incidents, self._non_finite = incidents, non_finite
        self._sigmas, self._max_skips = spike_sigmas, max_skips
        self._streaks: dict[str, Streak] = {}  # by objective, as are the next two
        self._recent: dict[str, RecentValues] = {}
        self._trained: dict[str, int] = {}
        self._unread: list[tuple[int, str, torch.Tensor]] = []
        self._skipped: torch.Tensor | None = None
        incidents.add_pending = self.read

    def start(self, trainer: Any) -> None:
        self._trainer, self._buffers = trainer, BufferCopy(trainer.model)
        self._exchange = create_exchange(3 * torch.float32.itemsize)
        trainer.storage.losses.requires_finite = not self._non_finite

    def before_step(self) -> None:
        self._buffers.take()
        self._skipped = None

    def should_skip(self, objective: Objective, losses: Losses) -> bool | torch.Tensor:
        """Once one objective is skipped, so are the later ones of the step."""
        values, rank = self._measure(objective, losses)
        finite = values.isfinite()
        skip = ~finite.all()
        if self._sigmas:
            skip = skip | self._recent_values(objective).check(values, self._sigmas)
        if scaler := self._trainer.precision.scaler:
            # The scaler skips its own overflows. With no scale left to lower, they are not its own.
            scale = scaler.scale(torch.ones((), device=values.device))
            skip = skip & ~(finite[0] & ~finite[1] & (scale > 1))
        decision = torch.cat([skip[None], values, rank[None]])
        self._unread.append((self._trainer.iter, objective.name, decision))
        self._skipped = skip if self._skipped is None else skip | self._skipped
        self.is_on_host = skip.is_cpu
        return bool(self._skipped) if self.is_on_host else self._skipped

    def _measure(self, objective: Objective, losses: Losses) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the mean loss and the gradient norm, and the rank with the largest loss."""
        gradients = [p.grad for p in parameters_of(objective.optimizer) if p.grad is not None]
        norm = self._trainer.strategy.total_norm(gradients, 2.0)
        loss, weight = total_of(losses), weight_of(losses)
        own = torch.empty(3, dtype=torch.float32, device=self._device(norm, loss))
        for index, value in enumerate((loss.reshape(()), norm, 1.0 if weight is None else weight)):
            own[index].fill_(value)
        by_rank, norms, weights = self._of_all_ranks(own).unbind(1)
        mean = (by_rank * weights).sum() / weights.sum().clamp(min=torch.finfo(own.dtype).tiny)
        return torch.stack([mean, norms.max()]), by_rank.argmax()

    def _of_all_ranks(self, own: torch.Tensor) -> torch.Tensor:
        if own.is_cpu:
            joined = bytearray(self._exchange(own.numpy().tobytes()))
            return torch.frombuffer(joined, dtype=own.dtype).view(-1, len(own))
        table = own.new_zeros((comm.get_world_size(), len(own)))
        table[comm.get_rank()] = own
        if len(table) > 1:
            dist.all_reduce(table)
        return table

    @staticmethod
    def _device(norm: torch.Tensor, loss: torch.Tensor) -> torch.device:
        """The norm of no gradients is on the CPU, and so may be a loss that is a constant."""
        return loss.device if norm.is_cpu else norm.device

    def _recent_values(self, objective: Objective) -> RecentValues:
        """They start again when parameters are frozen or unfrozen, which changes the norm."""
        name, trained = objective.name, parameters_of(objective.optimizer)
        count = sum(parameter.requires_grad for parameter in trained)
        if self._trained.get(name) != count:
            self._trained[name], self._recent[name] = count, RecentValues()
        return self._recent[name]

    def end_step(self, reads_device: bool) -> bool:
        if (skipped := self._skipped) is not None:
            self._buffers.restore_if(bool(skipped) if self.is_on_host else skipped)
        return True

    def read(self) -> None:
        """Record the incidents of the decisions so far. This waits for the device."""
        unread, self._unread = self._unread, []
        decisions = torch.stack([each for _, _, each in unread]).tolist() if unread else []
        for (iteration, objective, _), decision in zip(unread, decisions, strict=True):
            if not self.failed:  # otherwise the step is about to be abandoned
                self._record(iteration, objective, _Decision(*decision))

    def _record(self, iteration: int, objective: str, decision: _Decision) -> None:
        skipped, loss, norm, rank = decision
        is_finite = math.isfinite(loss) and math.isfinite(norm)
        if not skipped:
            if is_finite:  # an overflow of the scaler's does not end a streak
                self._streaks.pop(objective, None)
            return
        kind = "spike" if is_finite else "non_finite"
        details: dict[str, Any] = {"objective": objective} if objective else {}
        details |= {"loss": loss, "grad_norm": norm}
        if is_finite or not math.isfinite(loss):
            details["rank"] = int(rank)
        found = f"The loss is {loss:.4g} and the gradient norm {norm:.4g}"
        if not (is_finite or self._non_finite):
            raise NonFiniteError(f"{found} at iteration {iteration}.", iteration, **details)
        cause = ", a spike" if is_finite else ""
        self._incidents.add(
            iteration, kind, "skip", f"{found}{cause}, so the step is skipped.", **details
        )
        streak = self._streaks.get(objective, Streak(iteration, 0, kind))
        streak = self._streaks[objective] = streak._replace(length=streak.length + 1)
        if streak.length >= self._max_skips:
            self.failed = streak

    def longest_streak(self) -> Streak | None:
        return max(self._streaks.values(), key=lambda streak: streak.length, default=None)

    def first_in_doubt(self) -> int:
        """Return the earliest iteration at which a streak may turn out to have begun."""
        firsts = [streak.first for streak in self._streaks.values()]
        return min([*firsts, *(each[0] for each in self._unread[:1]), self._trainer.iter + 1])

    def state_dict(self) -> dict[str, Any]:
        self.read()
        return {
            "streaks": {name: tuple(streak) for name, streak in self._streaks.items()},
            "recent": {name: recent.state_dict() for name, recent in self._recent.items()},
            "trained": dict(self._trained),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._streaks = {name: Streak(*each) for name, each in state.get("streaks", {}).items()}
        failed = [streak for streak in self._streaks.values() if streak.length >= self._max_skips]
        self.failed, self._unread = min(failed, default=None), []
        self._trained = dict(state.get("trained", {})) if state.get("recent") else {}
        self._recent = {name: RecentValues() for name in self._trained}
        for name, recent in self._recent.items():
            recent.load_state_dict(state["recent"][name])
