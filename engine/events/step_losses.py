"""Reading losses from the device, averaging them over the ranks, and checking them."""

import math
from collections.abc import Callable, Mapping

import torch

from engine import comm
from engine.utils.errors import NonFiniteError

from .history import History

# An iteration, the seconds that its data took, and its losses.
_Step = tuple[int, float | None, dict[str, float]]


class StepLosses:
    """Keeps each step's losses as tensors, so that the step never waits for the device.

    `show` puts this rank's values into the histories. `share` replaces them with the means over
    all ranks.
    """

    def __init__(self, history: Callable[[str], History]) -> None:
        self._history = history
        self._on_device: list[tuple[int, float | None, Mapping[str, torch.Tensor]]] = []
        self._unshared: list[_Step] = []
        self._shown = 0

    def add(
        self, iteration: int, losses: Mapping[str, torch.Tensor], data_time: float | None = None
    ) -> None:
        """Record one step's detached scalar losses, which must not change until they are read."""
        self._on_device.append((iteration, data_time, losses))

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
        by_rank = comm.all_gather(own)
        self._forget(own if shown else [])
        self._record(own if len(by_rank) == 1 else _averaged(by_rank))
        _require_finite(by_rank)

    def _forget(self, steps: list[_Step]) -> None:
        names = {name for _, _, losses in steps for name in (*losses, "total_loss", "data_time")}
        for name in names:
            self._history(name).forget_from(steps[0][0])

    def _read_device(self) -> None:
        steps, self._on_device = self._on_device, []
        tensors = [loss for _, _, losses in steps for loss in losses.values()]
        if not tensors:
            return
        if len({(loss.device, loss.dtype, loss.ndim) for loss in tensors}) > 1:
            tensors = [loss.to(tensors[0].device, torch.float32).reshape(()) for loss in tensors]
        values = iter(torch.stack(tensors).flatten().tolist())  # one read for all of them
        for iteration, data_time, losses in steps:
            self._unshared.append((iteration, data_time, {name: next(values) for name in losses}))

    def _record(self, steps: list[_Step]) -> None:
        for iteration, data_time, losses in steps:
            entries = losses | {"total_loss": sum(losses.values()), "data_time": data_time}
            for name, value in entries.items():
                if value is not None:
                    self._history(name).update(value, iteration)


def _averaged(by_rank: list[list[_Step]]) -> list[_Step]:
    """Return each step's mean losses, and the data time of its slowest rank."""
    averaged: list[_Step] = []
    for steps in zip(*by_rank, strict=True):
        means: dict[str, float] = {}
        for _, _, losses in steps:
            for name, value in losses.items():
                means[name] = means.get(name, 0.0) + value / len(steps)
        times = [data_time for _, data_time, _ in steps if data_time is not None]
        averaged.append((steps[0][0], max(times, default=None), means))
    return averaged


def _require_finite(by_rank: list[list[_Step]]) -> None:
    faults = [
        (iteration, rank, name, value)
        for rank, steps in enumerate(by_rank)
        for iteration, _, losses in steps
        for name, value in losses.items()
        if not math.isfinite(value)
    ]
    if faults:
        iteration, rank, name, value = min(faults)
        raise NonFiniteError(
            f"The loss {name} became {value} on rank {rank} at iteration {iteration}. Nothing from "
            "then on was saved. Check that rank's data, lower the learning rate or clip gradients."
        )
