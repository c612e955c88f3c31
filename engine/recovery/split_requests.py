"""How a rank that has run out of memory tells the others, or the restarted job."""

import json
import os
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from engine import comm
from engine.utils.errors import RestartNeeded, RunError
from engine.utils.output_file import OutputFile

from .saving import saving_hook

REQUESTS_FILE = "out_of_memory.json"
_NO_REQUEST = 2**62


class Request(NamedTuple):
    """`rank` asks for micro-batches of at most `size` samples, at `iteration`."""

    iteration: int
    size: int
    rank: int


def exchange_requests(
    own: Request | None, iteration: int, patience: timedelta
) -> tuple[Request | None, bool]:
    """Return the request for the smallest size, and whether the ranks can go on together.

    They cannot if the model has collectives of its own, as SyncBatchNorm does, and one rank has
    missed some. The others then never get here or, under NCCL, have started more of them.
    """
    if (ranks := comm.get_world_size()) == 1:
        return own, True
    world: Any = dist.group.WORLD
    started = world._get_sequence_number_for_group()
    least = np.array([own.size * ranks + own.rank if own else _NO_REQUEST, started, -started])
    group = comm.control_group()
    work: Any = dist.all_reduce(torch.from_numpy(least), dist.ReduceOp.MIN, group, async_op=True)
    if own:
        try:
            work.wait(patience)
        except RuntimeError:
            return own, False
    else:
        work.wait()
    if least[0] == _NO_REQUEST:
        return None, True
    return Request(iteration, *divmod(int(least[0]), ranks)), bool(least[1] == -least[2])


class RestartRequests:
    """The requests in each machine's run folder. All ranks must construct this together."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._file = trainer, None
        self._waiting: list[Request] = []
        may_restart = comm.get_world_size() > 1 or not trainer.strategy.has_local_passes()
        if may_restart and (hook := saving_hook(trainer)):
            folder = hook.run_checkpointer().save_dir
            self._file = OutputFile.at(os.path.join(folder, REQUESTS_FILE))
            by_rank = comm.all_gather(_parse(self._file.read()))
            self._waiting = sorted({request for own in by_rank for request in own})
            if not trainer.resumed:
                hook.save_as_latest()  # without a checkpoint, a restart would be a new run

    def take_due(self) -> list[Request]:
        """Return the requests up to the current iteration, each once."""
        due = [each for each in self._waiting if each.iteration <= self._trainer.iter]
        del self._waiting[: len(due)]
        return due

    def ask(self, request: Request) -> RunError:
        """Record `request`, and return the error that ends this launch."""
        found = f"Rank {request.rank} ran out of memory at iteration {request.iteration}."
        if not self._file:
            return RunError(
                f"{found} Splitting this step takes a restart, which needs a PeriodicCheckpointer "
                "on every rank, and an OUTPUT_DIR."
            )
        self._file.append(json.dumps(request._asdict()) + "\n")
        self._file.flush()
        plan = f"When the run resumes, micro-batches have a size of {request.size} from there on."
        return RestartNeeded(f"{found} {plan}", change=request.size)


def _parse(text: str) -> list[Request]:
    requests = []
    for line in text.splitlines():
        # Without a damaged line, its step fails and asks again.
        with suppress(ValueError, KeyError, TypeError, OverflowError):
            record = json.loads(line)
            requests.append(Request(*(int(record[key]) for key in Request._fields)))
    return [request for request in requests if request.size > 0]
