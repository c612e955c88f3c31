"""Making a step that has run out of memory again, in smaller micro-batches.

Where the strategy allows it, each rank first runs its passes alone. The ranks then tell each other
whether that worked, and either average the gradients or all try again. Otherwise a rank that fails
leaves the others inside a collective, so it records the step and asks for a restart.
"""

import gc
import json
import os
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from engine import comm
from engine.loop.step_recovery import StepRecovery
from engine.memory.out_of_memory import allocator_error
from engine.parallel.objective import Losses, Objective
from engine.parallel.splitting import count_samples, split_micro_batches
from engine.utils import InputError
from engine.utils.errors import RestartNeeded
from engine.utils.notes import add_note
from engine.utils.output_file import OutputFile
from engine.utils.random_state import snapshot_generators

from .buffer_copy import BufferCopy
from .incidents import Incidents
from .saving import saving_hook

REQUESTS_FILE = "out_of_memory.json"
# The smaller size is kept once it was needed this often within this many iterations.
_KEEP_AFTER, _KEEP_WITHIN = 3, 20
# A rank that has failed waits this long for the others, and ten times its slowest passes.
_SECONDS_TO_WAIT = 30.0


class Splitting(StepRecovery):
    """Cuts each micro-batch into 2, 4, 8... parts. The incidents are its whole saved state."""

    def __init__(self, incidents: Incidents) -> None:
        self._incidents = incidents
        self._slowest = 0.0

    def start(self, trainer: Any) -> None:
        self._trainer, self._buffers = trainer, BufferCopy(trainer.model)
        earlier = self._incidents.of_kind("out_of_memory")
        self._kept_parts = max((each["parts"] for each in earlier if each["kept"]), default=1)
        self._file, self._requests = None, []
        may_restart = comm.get_world_size() > 1 or not trainer.strategy.has_local_passes()
        if may_restart and (hook := saving_hook(trainer)):
            self._file = OutputFile.at(
                os.path.join(hook.run_checkpointer().save_dir, REQUESTS_FILE)
            )
            by_rank = comm.all_gather(_parse_requests(self._file.read()))
            self._requests = sorted({request for own in by_rank for request in own})
            if not trainer.resumed:
                hook.save_as_latest()  # without a checkpoint, a restart would be a new run

    def compute_gradients(self, trainer: Any, micro_batches: list[Any]) -> Losses:
        self._apply_requests()
        objective, strategy, parts = trainer.objective, trainer.strategy, self._kept_parts
        if not strategy.has_local_passes():
            try:
                return self._run(strategy.forward_backward, objective, micro_batches, parts)
            except Exception as error:
                self._raise_unless_splittable(error, micro_batches, parts)
                raise self._restart(parts) from error
        self._buffers.take()
        restore_generators, failed_ranks = snapshot_generators(()), []
        while isinstance(outcome := self._attempt(objective, micro_batches, parts), int):
            failed_ranks.append(outcome)
            parts *= 2
            objective.optimizer.zero_grad()
            self._buffers.restore()
            restore_generators()
            gc.collect()  # the error's frames hold the activations
        strategy.average_gradients(objective)
        if failed_ranks:
            self._record(failed_ranks[0], parts, "split", kept=self._recurs(parts))
        return outcome

    def _run(self, passes: Any, objective: Objective, batches: list[Any], parts: int) -> Losses:
        if parts > 1:
            self._require_splittable(batches, parts)
            dimension = self._trainer.strategy.batch_dim
            objective, batches = split_micro_batches(objective, batches, parts, dimension)
        return passes(objective, batches, self._trainer.precision)

    def _attempt(self, objective: Objective, micro_batches: list[Any], parts: int) -> Losses | int:
        """Return the losses, or else the first rank that has run out of memory."""
        began, losses = time.monotonic(), None
        try:
            losses = self._run(self._trainer.strategy.local_passes, objective, micro_batches, parts)
            self._slowest = max(self._slowest, time.monotonic() - began)
        except Exception as error:
            self._raise_unless_splittable(error, micro_batches, parts)
        patience = timedelta(seconds=_SECONDS_TO_WAIT + 10 * self._slowest)
        failed, can_retry = _exchange(losses is None, patience)
        if losses is None and not can_retry:
            raise self._restart(parts)
        if not can_retry:
            comm.synchronize()  # until the rank that has failed ends the job
        return failed if losses is None or failed >= 0 else losses

    def _raise_unless_splittable(self, error: Exception, batches: list[Any], parts: int) -> None:
        if allocator_error(error) is None:
            raise error
        try:
            largest = max(self._require_splittable(batches, 2 * parts))
        except InputError as refusal:
            add_note(error, str(refusal))
            raise error from error.__cause__
        if parts >= largest:
            add_note(error, "The step cannot be split further: a single sample does not fit.")
            raise error

    def _require_splittable(self, batches: list[Any], parts: int) -> list[int]:
        """Return the batches' sizes."""
        strategy = self._trainer.strategy
        sizes = [count_samples(batch, strategy.batch_dim) for batch in batches]
        limit = getattr(self._trainer.data_loader, "batch_size", None)
        if isinstance(limit, int) and max(sizes) > limit:
            raise InputError(
                f"A batch of {limit} samples cannot be split, since its tensors have the size "
                f"{max(sizes)} where the samples should be, along dimension {strategy.batch_dim}."
            )
        # All ranks need one number of passes, and a pipeline cannot weight unequal ones.
        if (not strategy.has_local_passes() and min(sizes) < parts) or (
            not strategy.runs_whole_model and any(size % parts for size in sizes)
        ):
            raise InputError(
                f"Under {strategy.name}, a micro-batch of {min(sizes)} samples cannot be cut into "
                f"{parts}."
            )
        return sizes

    def _restart(self, parts: int) -> Exception:
        iteration, rank = self._trainer.iter, comm.get_rank()
        found = f"Rank {rank} ran out of memory at iteration {iteration}"
        if not self._file:
            return InputError(
                f"{found}. Splitting this step takes a restart, which needs a PeriodicCheckpointer "
                "on every rank, and an OUTPUT_DIR."
            )
        request = {"iteration": iteration, "parts": 2 * parts, "rank": rank}
        self._file.append(json.dumps(request) + "\n")
        self._file.flush()
        return RestartNeeded(
            f"{found}. When the run resumes, it cuts each micro-batch into {2 * parts} from there.",
            change=parts,
        )

    def _apply_requests(self) -> None:
        """The steps before a request's stay whole, so it does not matter where the run resumed."""
        while self._requests and self._requests[0][0] <= self._trainer.iter:
            _, parts, rank = self._requests.pop(0)
            if parts > self._kept_parts:
                self._record(rank, parts, "restart", kept=True)

    def _recurs(self, parts: int) -> bool:
        now, earlier = self._trainer.iter, self._incidents.of_kind("out_of_memory")
        recent = [each for each in earlier if 0 <= now - each["iteration"] < _KEEP_WITHIN]
        return 1 + sum(each["parts"] >= parts for each in recent) >= _KEEP_AFTER

    def _record(self, rank: int, parts: int, action: str, kept: bool) -> None:
        self._kept_parts = parts if kept else self._kept_parts
        self._incidents.add(
            *(self._trainer.iter, "out_of_memory", action),
            f"Rank {rank} ran out of memory, so each micro-batch is cut into {parts}, "
            + ("from now on." if kept else "for this step."),
            rank=rank,
            parts=parts,
            kept=kept,
        )


def _parse_requests(text: str) -> list[tuple[int, int, int]]:
    requests = []
    for line in text.splitlines():
        with suppress(ValueError, KeyError, TypeError):  # the step then fails and asks again
            request = json.loads(line)
            requests.append(
                (int(request["iteration"]), int(request["parts"]), int(request["rank"]))
            )
    return requests


def _exchange(has_failed: bool, patience: timedelta) -> tuple[int, bool]:
    """Return the first rank that has failed or -1, and whether the ranks can go on together.

    They cannot if the model has collectives of its own, as SyncBatchNorm does, and one rank has
    missed some. The others then never get here or, under NCCL, have started more of them.
    """
    rank, ranks = comm.get_rank(), comm.get_world_size()
    if ranks == 1:
        return (0 if has_failed else -1), True
    world: Any = dist.group.WORLD
    started = world._get_sequence_number_for_group()
    largest = np.array([(ranks - rank) * has_failed, started, -started], np.int64)
    group = comm.control_group()
    work: Any = dist.all_reduce(torch.from_numpy(largest), dist.ReduceOp.MAX, group, async_op=True)
    try:
        work.wait(patience) if has_failed else work.wait()
    except RuntimeError:
        if not has_failed:
            raise
        return rank, False
    if not largest[0]:
        return -1, True
    return ranks - int(largest[0]), bool(largest[1] == -largest[2])
