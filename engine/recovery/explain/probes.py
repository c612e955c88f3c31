"""Running the passes of a step again, on other selections of its samples.

All ranks run the same micro-batch, with the random numbers of the rank that had it. The averaged
gradient is then that micro-batch's own, and the ranks stay in step under every strategy.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from engine import comm
from engine.parallel import unwrap_model
from engine.parallel.buffers import snapshot
from engine.parallel.objective import Losses, total_of
from engine.parallel.optimizer_state import parameters_of
from engine.parallel.splitting import count_samples, take_samples
from engine.parallel.weighting import weight_of
from engine.parallel.wrappers import named_parameters
from engine.utils import InputError, map_tensors, report_progress, to_device
from engine.utils.devices import device_of
from engine.utils.random_state import get_random_state, set_random_state


class Loss(NamedTuple):
    """A step's loss: the mean, its weight, and each rank's own."""

    mean: float
    weight: float
    by_rank: list[float]

    @classmethod
    def of(cls, losses: Losses) -> "Loss":
        weight = weight_of(losses)
        own = total_of({name: float(loss) for name, loss in losses.items()})
        pairs = comm.all_gather((own, 1.0 if weight is None else float(weight)))
        total = sum(weight for _, weight in pairs)
        mean = sum(loss * weight for loss, weight in pairs) / (total or 1)
        return cls(mean, total, [loss for loss, _ in pairs])


@dataclass
class MicroBatch:
    """One of a rank's micro-batches. `indices` is empty if its loader has none."""

    rank: int
    number: int
    batch: Any
    indices: list[Any]
    random_state: dict[str, Any]

    def __post_init__(self) -> None:
        size = len(self.indices)
        if type(self.batch) is tuple and all(
            type(f) is tuple and len(f) == size for f in self.batch
        ):
            self.batch = tuple(map(list, self.batch))  # as from `tuple(zip(*samples))`
        self._dim: int | None = None
        self.size = 1  # a batch that cannot be cut counts as one sample
        for dim in (1, 0):  # a recurrent network may have time as the first dimension
            with suppress(InputError):
                size = count_samples(self.batch, dim)
                if size == len(self.indices) or not (self.indices or dim):
                    self._dim, self.size = dim, size

    def take(self, positions: Sequence[int] | None) -> Any:
        """Return a batch of the samples at `positions`, or else the batch itself."""
        if positions is None or self._dim is None:
            return self.batch
        return take_samples(self.batch, positions, self._dim)

    def describe(self, position: int) -> dict[str, Any]:
        place = {"rank": self.rank, "micro_batch": self.number}
        if self._dim is None and len(self.indices) != 1:
            return {"sample": None, "batch": self.indices} | place
        index = self.indices[position] if self.indices else None
        return {"sample": index} | place | {"position": position}


class Probes:
    """Create this just before the step's passes.

    Args:
        compute: computes the gradients of a list of micro-batches, and returns the losses.
    """

    def __init__(self, trainer: Any, compute: Callable[..., Losses], batches: list[Any]) -> None:
        self.trainer, self.model = trainer, unwrap_model(trainer.model)
        self._compute = compute
        self._batches = map_tensors(torch.clone, batches)  # the model may change them in place
        self._restore_model, self._random_state = snapshot(self.model.modules()), get_random_state()

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Leave the step as it is after the block, whose passes run without a loss scale."""
        trainer, precision = self.trainer, self.trainer.precision
        restore_model, random_state = snapshot(self.model.modules()), get_random_state()
        gradients = {p: p.grad.clone() for p in self.model.parameters() if p.grad is not None}
        trainer.precision = copy.copy(precision)
        trainer.precision.scaler = None
        yield
        trainer.precision = precision
        for parameter in self.model.parameters():
            parameter.grad = gradients.get(parameter)
        restore_model()
        set_random_state(random_state)

    def gradients(self) -> dict[str, torch.Tensor]:
        """Return those of the current objective, by the names of their parameters."""
        names: dict[Any, str] = {p: n for n, p in reversed(named_parameters(self.model).items())}
        trained = parameters_of(self.trainer.objective.optimizer)
        return {names[p]: p.grad for p in trained if p in names and p.grad is not None}

    def micro_batches(self) -> Iterator[tuple[MicroBatch, Loss]]:
        """Run and yield the micro-batches of all ranks."""
        taken = self.trainer._data_feed.taken_indices
        is_known = len(taken) == len(self._batches)  # an override may have made the batches
        for rank in range(0, comm.get_world_size(), self.trainer.strategy.mesh.model_size):
            random_state = comm.broadcast(self._random_state, rank)
            for number, batch in enumerate(self._batches):
                own = to_device(batch, "cpu"), taken[number] if is_known else []
                micro_batch = MicroBatch(rank, number, *comm.broadcast(own, rank), random_state)
                loss, random_state = self.run(micro_batch), get_random_state()
                yield micro_batch, loss

    def run(self, micro_batch: MicroBatch, positions: Sequence[int] | None = None) -> Loss:
        """Compute the gradients of `micro_batch.take(positions)`, and return its loss."""
        batch = map_tensors(torch.clone, micro_batch.take(positions))
        if self.trainer.moves_batches:
            batch = to_device(batch, device_of(self.model))
        self._restore_model()
        set_random_state(micro_batch.random_state)
        report_progress()
        return Loss.of(self._compute([batch]))
