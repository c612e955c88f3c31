"""Reading losses from the device, averaging them over the ranks, and checking them."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from engine import comm
from engine.utils.errors import InputError, NonFiniteError

from .history import History

logger = logging.getLogger(__name__)

# The names, and the prefixes, under which the built-in hooks and writers record their own metrics.
_ENGINE_METRICS = {
    *("iteration", "epoch", "time", "data_time", "eta_seconds", "samples_per_second", "lr"),
    *("lr/", "grad_norm/", "memory/", "val/", "validation/"),
}


class _Step(NamedTuple):
    iteration: int
    data_time: float | None
    losses: dict[str, float]
    weight: float = 1.0


class _StepOnDevice(NamedTuple):
    iteration: int
    data_time: float | None
    losses: Mapping[str, torch.Tensor]
    weight: torch.Tensor | float | None


class StepLosses:
    """Keeps each step's losses as tensors, so that the step never waits for the device.

    `show` puts this rank's values into the histories. `share` replaces them with the means over
    all ranks.

    Attributes:
        requires_finite: False leaves out the losses of a step with a NaN, which is skipped.
        all_gather: the collective of `share`.
    """

    def __init__(self, history: Callable[[str], History]) -> None:
        self.requires_finite = True
        self.all_gather: Callable[[list[_Step]], list[list[_Step]]] = comm.all_gather
        self._history = history
        self._on_device: list[_StepOnDevice] = []
        self._unshared: list[_Step] = []
        self._shown = 0

    def add(
        self,
        iteration: int,
        losses: Mapping[str, torch.Tensor],
        data_time: float | None = None,
        weight: torch.Tensor | float | None = None,
    ) -> None:
        """Record one step's detached scalar losses, which must not change until they are read.

        Args:
            losses: `total_loss` is their sum, unless it is one of them. One that has the name of a
                metric of the engine's, such as `time`, is recorded as `loss/time`.
            weight: this rank's weight in the mean over the ranks.
        """
        self._on_device.append(_StepOnDevice(iteration, data_time, losses, weight))

    def discard(self, iteration: int) -> None:
        """Drop the losses of `iteration`, which must be the latest and not yet shared."""
        self._on_device = [step for step in self._on_device if step[0] != iteration]
        self._forget([step for step in self._unshared if step[0] == iteration])
        self._unshared = [step for step in self._unshared if step[0] != iteration]
        self._shown = min(self._shown, len(self._unshared))

    def show(self) -> None:
        """Make every step so far readable, with this rank's values where none were shared."""
        if self._on_device:
            self._read_device()
            self._record(self._unshared[self._shown :])
            self._shown = len(self._unshared)

    def share(self) -> None:
        """Average the new steps over the ranks, and raise on NaN. All ranks must call this."""
        self._read_device()
        own, shown = self._unshared, self._shown
        self._unshared, self._shown = [], 0
        by_rank = self.all_gather(own)
        self._forget(own if shown else [])
        self._record(own if len(by_rank) == 1 else _averaged(by_rank))
        _require_counts(by_rank)
        if self.requires_finite:
            _require_finite(by_rank)

    def _forget(self, steps: list[_Step]) -> None:
        for name in {name for step in steps for name in _entries(step)}:
            self._history(name).forget_from(steps[0].iteration)

    def _read_device(self) -> None:
        steps, self._on_device = self._on_device, []
        tensors = [loss for step in steps for loss in step.losses.values()]
        if not tensors:
            return
        weights = _read([step.weight for step in steps if isinstance(step.weight, torch.Tensor)])
        values = _read(tensors)
        for iteration, data_time, losses, weight in steps:
            weight = next(weights) if isinstance(weight, torch.Tensor) else weight
            read = dict(zip(losses, values, strict=False))
            self._unshared.append(
                _Step(iteration, data_time, read, 1.0 if weight is None else weight)
            )

    def _record(self, steps: list[_Step]) -> None:
        for step in steps:
            entries = _entries(step)
            if not (self.requires_finite or math.isfinite(entries["total_loss"] or 0)):
                entries = {"data_time": step.data_time}
            for name, value in entries.items():
                if value is not None:
                    self._history(name).update(value, step.iteration)


def _read(scalars: list[torch.Tensor]) -> Iterator[float]:
    """Read all `scalars` from the device at once."""
    if len({(each.device, each.dtype, each.ndim) for each in scalars}) > 1:
        scalars = [each.to(scalars[0].device, torch.float32).reshape(()) for each in scalars]
    return iter(torch.stack(scalars).flatten().tolist() if scalars else ())


def _entries(step: _Step) -> dict[str, float | None]:
    """Return what is recorded for `step`, by name."""
    names = map(_metric_name, step.losses)
    entries: dict[str, float | None] = dict(zip(names, step.losses.values(), strict=True))
    entries.setdefault("total_loss", sum(step.losses.values()))
    entries["data_time"] = step.data_time
    return entries


@functools.cache
def _metric_name(loss: str) -> str:
    if "".join(loss.partition("/")[:2]) not in _ENGINE_METRICS:
        return loss
    logger.warning("The engine has a metric named %s, so that loss is loss/%s.", loss, loss)
    return f"loss/{loss}"


def _averaged(by_rank: list[list[_Step]]) -> list[_Step]:
    """Return each step's weighted mean losses, and the data time of its slowest rank."""
    averaged: list[_Step] = []
    for steps in zip(*by_rank, strict=True):
        means: dict[str, float] = {}
        total = sum(step.weight for step in steps) or 1.0
        for step in steps:
            for name, value in step.losses.items():
                means[name] = means.get(name, 0.0) + value * step.weight / total
        times = [step.data_time for step in steps if step.data_time is not None]
        averaged.append(_Step(steps[0].iteration, max(times, default=None), means))
    return averaged


def _require_counts(by_rank: list[list[_Step]]) -> None:
    for rank, steps in enumerate(by_rank):
        for iteration, _, _, weight in steps:
            if not 0 <= weight < math.inf:
                raise InputError(
                    f"loss_weight came to {weight} on rank {rank} at iteration {iteration}. It "
                    "must be a count, such as that of the tokens in the batch."
                )


def _require_finite(by_rank: list[list[_Step]]) -> None:
    faults = []
    for rank, steps in enumerate(by_rank):
        for iteration, _, losses, _ in steps:
            # Beside a finite `total_loss`, another entry may be a metric with no value.
            if not math.isfinite(losses.get("total_loss", math.nan)):
                faults += [
                    (iteration, rank, name == "total_loss", name, value)
                    for name, value in losses.items()
                    if not math.isfinite(value)
                ]
    if faults:
        iteration, rank, _, name, value = min(faults)
        raise NonFiniteError(
            f"The loss {name} became {value} on rank {rank} at iteration {iteration}. Nothing from "
            "then on was saved. Check that rank's data, lower the learning rate or clip gradients.",
            iteration,
            loss=value,
            rank=rank,
        )
