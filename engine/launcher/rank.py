"""Runs one rank: joins the process group, calls the user's function and reports a failure."""

import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from engine import comm
from engine.utils import InputError
from engine.utils.console import tolerant_console
from engine.utils.errors import RunError
from engine.utils.logger import log_to_files_only, release_logs
from engine.utils.signals import Interrupted, stop_signals

from .cores import share_cores
from .failure import JobFailure, report_failure, wait_if_peer_failure
from .interfaces import choose_interface
from .placement import Placement
from .rendezvous import StoreAddress
from .watchdog import Timeouts, Watchdog


@dataclass(frozen=True)
class Job:
    """The function that every rank runs, the timeout of its collectives, and the watchdog's."""

    main_func: Callable[..., Any]
    args: tuple[Any, ...]
    timeout: timedelta
    hang_timeouts: Timeouts

    def run(self) -> Any:
        _running.append(self)
        try:
            return self.main_func(*self.args)
        finally:
            _running.pop()


_running: list[Job] = []  # global because `main_func` gets nothing but the user's arguments


def is_in_job() -> bool:
    """Return whether this process is running the `main_func` of a `launch`."""
    return bool(_running)


class CommonResult:
    """The base of a result that all ranks have, which `launch` returns in every process."""


@dataclass(frozen=True)
class RankPlace:
    """A rank's place in the job. It is its launcher's `index`-th."""

    rank: int
    world_size: int
    index: int
    master: StoreAddress


def run_single_rank(job: Job, placement: Placement) -> Any:
    """Run a one-rank job in this process. Unexpected exceptions propagate, for debuggers."""
    store = dist.HashStore()
    try:
        with stop_signals.handled(), Watchdog(job.hang_timeouts, store):
            if placement.first_gpu:
                torch.cuda.set_device(placement.gpu_of(0))
            result = job.run()
            release_logs()
            return result
    except (Exception, Interrupted) as error:
        failure = JobFailure.from_exception(error, rank=0)
        log_to_files_only(logging.ERROR, failure.message)
        if not isinstance(error, InputError | RunError | Interrupted):
            raise
        raise SystemExit(report_failure(store, failure).code) from None


def run_under_torchrun(job: Job, placement: Placement) -> Any:
    """Run the rank that torchrun assigned to this process. Returns its result if it is rank 0."""
    with Watchdog(job.hang_timeouts):
        store, rank, world_size = next(dist.rendezvous("env://", timeout=job.timeout))
    # torchrun's store outlives a restart and a `launch`, and still has their ranks' addresses.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    number = store.add(f"hookline/{attempt}/launches/{rank}", 1)
    store = dist.PrefixStore(f"hookline/{attempt}/{number}", store)
    place = RankPlace(rank, world_size, 0, StoreAddress(os.environ["MASTER_ADDR"]))
    with Watchdog(job.hang_timeouts, store, rank, world_size):
        code, result = run_rank(job, placement, store, place)
    if code:
        raise SystemExit(code)
    return result if rank == 0 or isinstance(result, CommonResult) else None


@tolerant_console()
def run_rank(
    job: Job, placement: Placement, store: dist.Store, place: RankPlace
) -> tuple[int, Any]:
    """Run the job as one of several ranks, or under a launcher. Returns exit code and result."""
    result = None
    try:
        with stop_signals.handled():
            if placement.uses_cuda:
                torch.cuda.set_device(placement.gpu_of(place.index))
            choose_interface(place.master, store, place.rank, place.world_size)
            if place.world_size > 1:
                _join_process_groups(job, placement, store, place.rank, place.world_size)
                share_cores()
            try:
                result = job.run()
            except SystemExit as end:
                if end.code:
                    raise
    except BaseException as error:
        wait_if_peer_failure(error, store)
        failure = report_failure(store, JobFailure.from_exception(error, place.rank))
        log_to_files_only(logging.ERROR, failure.message)
        return failure.code, None
    release_logs()
    if dist.is_initialized():
        dist.destroy_process_group()
    return 0, result


def _join_process_groups(
    job: Job, placement: Placement, store: dist.Store, rank: int, world_size: int
) -> None:
    if rank == 0 and not placement.uses_cuda:
        print(f"Starting {world_size} ranks on the CPU.", file=sys.stdout, flush=True)
    _clear_nccl_failure(store)
    dist.init_process_group(
        placement.backend, store=store, rank=rank, world_size=world_size, timeout=job.timeout
    )
    comm.set_timeout(job.timeout)
    comm.group_by_machine(placement.machine)


def _clear_nccl_failure(store: dist.Store) -> None:
    """A failing NCCL group sets this key outside any prefix, and every later group aborts on it."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    store.delete_key("exception_dump")
