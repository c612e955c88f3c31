"""Making a step that has run out of memory again, in smaller micro-batches.

Where the strategy allows it, each rank first runs its passes alone. The ranks then tell each other
whether that worked, and either average the gradients or all try again. Otherwise a rank that fails
leaves the others inside a collective, so it records the step and asks for a restart.
"""

import gc
import math
import time
from datetime import timedelta
from typing import Any

import torch

from engine import comm
from engine.loop.step_recovery import StepRecovery
from engine.memory.out_of_memory import allocator_error
from engine.parallel.objective import Losses
from engine.parallel.splitting import count_samples, split_micro_batches
from engine.utils import InputError, map_tensors
from engine.utils.notes import add_note
from engine.utils.random_state import snapshot_generators

from .buffer_copy import BufferCopy
from .incidents import Incidents
from .split_requests import Request, RestartRequests, exchange_requests

# The smaller size is kept once it was needed this often within this many iterations.
_KEEP_AFTER, _KEEP_WITHIN = 3, 20
# A rank that has failed waits this long for the others, and ten times its slowest passes.
_SECONDS_TO_WAIT = 30.0


class Splitting(StepRecovery):
    """Halves the size of the micro-batches until they fit. The incidents are its only state."""

    def __init__(self, incidents: Incidents) -> None:
        self._incidents = incidents
        self._slowest = 0.0

    def start(self, trainer: Any) -> None:
        self._trainer, self._buffers = trainer, BufferCopy(trainer.model)
        earlier = self._incidents.of_kind("out_of_memory")
        self._size = min((each["size"] for each in earlier if each["kept"]), default=math.inf)
        self._restarts = RestartRequests(trainer)

    def compute_gradients(self, trainer: Any, micro_batches: list[Any]) -> Losses:
        # The steps before a request's stay whole, so it does not matter where the run resumed.
        for request in self._restarts.take_due():
            if request.size < self._size:
                self._record(request, "restart", kept=True)
        if trainer.strategy.has_local_passes():
            return self._retry_in_process(micro_batches)
        outcome = self._attempt(trainer.strategy.forward_backward, micro_batches, self._size)
        if isinstance(outcome, Request):
            raise self._restarts.ask(outcome)
        return outcome

    def _retry_in_process(self, micro_batches: list[Any]) -> Losses:
        strategy, objective = self._trainer.strategy, self._trainer.objective
        self._buffers.take()
        restore_generators = snapshot_generators(())
        as_loaded = map_tensors(torch.clone, micro_batches)  # a model may change its input
        size, granted = self._size, None
        while True:
            outcome = self._attempt(strategy.local_passes, micro_batches, size)
            if not (request := self._agree(outcome if isinstance(outcome, Request) else None)):
                break
            size, granted = request.size, request
            micro_batches = map_tensors(torch.clone, as_loaded)
            objective.optimizer.zero_grad()
            self._buffers.restore()
            restore_generators()
            gc.collect()  # the error's frames hold the activations
        assert not isinstance(outcome, Request)
        strategy.average_gradients(objective)
        if granted:
            self._record(granted, "split", kept=self._recurs(granted.size))
        return outcome

    def _attempt(self, passes: Any, batches: list[Any], size: float) -> Losses | Request:
        """Run the passes on parts of at most `size` samples, or else ask for a smaller size."""
        trainer, began = self._trainer, time.monotonic()
        objective, pieces = trainer.objective, [*batches]
        if size < math.inf:
            parts, dimension = self._parts(batches, size), trainer.strategy.batch_dim
            objective, pieces = split_micro_batches(objective, batches, parts, dimension)
        largest = self._largest(pieces)  # first, since a model may change its input
        try:
            losses = passes(objective, pieces, trainer.precision)
        except Exception as error:
            if allocator_error(error) is None:
                raise
            if isinstance(largest, str):
                add_note(error, largest)
                raise
            return Request(trainer.iter, math.ceil(largest / 2), comm.get_rank())
        self._slowest = max(self._slowest, time.monotonic() - began)
        return losses

    def _agree(self, own: Request | None) -> Request | None:
        """Return the request for the smallest size of any rank's, if there is one."""
        patience = timedelta(seconds=_SECONDS_TO_WAIT + 10 * self._slowest)
        request, can_retry = exchange_requests(own, self._trainer.iter, patience)
        if own and not can_retry:
            raise self._restarts.ask(own)
        if not can_retry:
            comm.synchronize()  # until the rank that has failed ends the job
        return request

    def _largest(self, batches: list[Any]) -> int | str:
        """Return the number of samples in the largest batch, or why they cannot be split."""
        try:
            largest = max(self._sizes(batches))
        except InputError as refusal:
            return str(refusal)
        return largest if largest > 1 else "The step cannot be split: a single sample does not fit."

    def _sizes(self, batches: list[Any]) -> list[int]:
        dimension = self._trainer.strategy.batch_dim
        sizes = [count_samples(batch, dimension) for batch in batches]
        limit = getattr(self._trainer.data_loader, "batch_size", None)
        if isinstance(limit, int) and max(sizes) > limit:
            raise InputError(
                f"A batch of {limit} samples cannot be split, since its tensors have the size "
                f"{max(sizes)} where the samples should be, along dimension {dimension}."
            )
        return sizes

    def _parts(self, batches: list[Any], size: float) -> list[int]:
        """Return into how many parts to cut each of `batches`."""
        strategy, sizes = self._trainer.strategy, self._sizes(batches)
        parts = [math.ceil(each / size) for each in sizes]
        if strategy.has_local_passes():
            return parts
        parts = [max(each) for each in zip(*comm.all_gather(parts), strict=True)]  # equal passes
        for count, samples in zip(parts, sizes, strict=True):
            # A pipeline cannot weight unequal parts.
            if samples < count or (samples % count and not strategy.runs_whole_model):
                raise InputError(
                    f"Under {strategy.name}, a micro-batch of {samples} samples cannot be cut into "
                    f"{count}. Raise SOLVER.ACCUMULATE_STEPS in place of RECOVERY.OUT_OF_MEMORY."
                )
        return parts

    def _recurs(self, size: int) -> bool:
        now, earlier = self._trainer.iter, self._incidents.of_kind("out_of_memory")
        recent = [each for each in earlier if 0 <= now - each["iteration"] < _KEEP_WITHIN]
        return 1 + sum(each["size"] <= size for each in recent) >= _KEEP_AFTER

    def _record(self, request: Request, action: str, kept: bool) -> None:
        _, size, rank = request
        self._size = size if kept else self._size
        self._incidents.add(
            *(self._trainer.iter, "out_of_memory", action),
            f"Rank {rank} ran out of memory, so micro-batches are cut to a size of {size} "
            + ("from now on." if kept else "for this step."),
            rank=rank,
            size=size,
            kept=kept,
        )
