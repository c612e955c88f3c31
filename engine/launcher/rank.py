"""Runs one rank: joins the process group, calls the user's function and reports a failure."""

import logging
import os
import socket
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
from .placement import Placement
from .rendezvous import StoreAddress
from .watchdog import job_store


@dataclass(frozen=True)
class Job:
    """The function that every rank runs, and the timeout of its collectives."""

    main_func: Callable[..., Any]
    args: tuple[Any, ...]
    timeout: timedelta


def run_single_rank(job: Job, placement: Placement) -> None:
    """Run a one-rank job in this process. Unexpected exceptions propagate, for debuggers."""
    store = dist.HashStore()
    try:
        with stop_signals.handled(), job_store(store):
            if placement.first_gpu:
                torch.cuda.set_device(placement.gpu_of(0))
            job.main_func(*job.args)
        release_logs()
    except (Exception, Interrupted) as error:
        failure = JobFailure.from_exception(error, rank=0)
        log_to_files_only(logging.ERROR, failure.message)
        if not isinstance(error, InputError | RunError | Interrupted):
            raise
        raise SystemExit(report_failure(store, failure).code) from None


def run_under_torchrun(job: Job, placement: Placement) -> None:
    """Run the rank that torchrun assigned to this process."""
    store, rank, world_size = next(dist.rendezvous("env://", timeout=job.timeout))
    # torchrun's store outlives a restart, and still has the addresses of the dead ranks.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"hookline/{attempt}", store)
    if StoreAddress(os.environ["MASTER_ADDR"]).is_loopback:
        bind_collectives_to_loopback()
    if code := run_rank(job, placement, store, rank, world_size, index=0):
        raise SystemExit(code)


@tolerant_console()
def run_rank(
    job: Job, placement: Placement, store: dist.Store, rank: int, world_size: int, index: int
) -> int:
    """Run the job as its launcher's `index`-th rank. Returns the exit code."""
    try:
        with stop_signals.handled(), job_store(store):
            if placement.uses_cuda:
                torch.cuda.set_device(placement.gpu_of(index))
            if world_size > 1:
                _join_process_groups(job, placement, store, rank, world_size)
                share_cores()
            try:
                job.main_func(*job.args)
            except SystemExit as end:
                if end.code:
                    raise
    except BaseException as error:
        wait_if_peer_failure(error)
        failure = report_failure(store, JobFailure.from_exception(error, rank))
        log_to_files_only(logging.ERROR, failure.message)
        return failure.code
    release_logs()
    if dist.is_initialized():
        dist.destroy_process_group()
    return 0


def bind_collectives_to_loopback() -> None:
    """Make gloo and NCCL listen on loopback only, for a job on one machine."""
    interfaces = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")]
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if interfaces else ():
        os.environ.setdefault(variable, interfaces[0])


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
