"""The launcher process: torch's elastic agent, with graceful stops and one failure report."""

import logging
import os
import signal
import sys
import uuid
from contextlib import suppress
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import api as elastic
from torch.distributed.elastic.events import Event, EventSource
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from engine.utils import InputError
from engine.utils.errors import EXIT_FAILED
from engine.utils.launch_record import remove_launch_record
from engine.utils.signals import STOP_SIGNALS, Interrupted

from .failure import JobFailure, report_failure, reported_failure
from .placement import Placement
from .processes import start_fork_server, start_rank_process
from .rank import Job, bind_collectives_to_loopback, run_rank
from .rendezvous import RENDEZVOUS_TIMEOUT, StoreAddress, poll, wait_until

# The seconds that ranks get to close their files once the job is over. A save on a stop signal
# does not count against this: the job is over only when that is done.
_GRACE_AFTER_FAILURE = 3
_GRACE_AFTER_SIGNAL = 10


def supervise(job: Job, placement: Placement, max_restarts: int) -> None:
    """Run this launcher's ranks to the end. Raises `SystemExit` unless the whole job succeeds."""
    start_fork_server()
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    supervisor = _Supervisor(job, placement, max_restarts)
    previous = {number: signal.signal(number, supervisor.on_signal) for number in STOP_SIGNALS}
    try:
        supervisor.run()
    except dist.DistError as error:
        lost = JobFailure(EXIT_FAILED, f"error: Lost the connection to machine 0: {error}")
        lost.show()
        raise SystemExit(lost.code) from None
    finally:
        remove_launch_record(supervisor.job_id)
        for number, handler in previous.items():
            signal.signal(number, handler)
    if supervisor.failure:
        raise SystemExit(supervisor.failure.code)


class _Rendezvous(StaticTCPRendezvous):
    """Joins the launchers at each attempt, under a key prefix that is new for that attempt."""

    def __init__(self, placement: Placement) -> None:
        self.address = StoreAddress.parse(placement.url)
        self.attempt = -1
        self._root: dist.Store | None = None
        seconds = int(RENDEZVOUS_TIMEOUT.total_seconds())
        super().__init__("", 0, placement.launcher, placement.launchers, "hookline", seconds)

    def next_rendezvous(self) -> RendezvousInfo:
        if self._root is None and self.rank == 0:
            self._root, self.address = self.address.serve()
        elif self._root is None:
            self._root = self.address.connect()
        self.attempt += 1
        store = _attempt_store(self._root, self.attempt)
        if store.add(f"launcher/{self.rank}", 1) > 1:
            raise InputError(
                f"--machine-rank {self.rank} has already joined this job. Give each machine its "
                "own; with a file:// address, delete the file that an earlier job left."
            )
        store.add("joined", 1)
        wait_until(lambda: store.add("joined", 0) >= self.world_size, "the other machines")
        where = RendezvousStoreInfo(self.address.host, self.address.port)
        return RendezvousInfo(store, self.rank, self.world_size, where)


def _attempt_store(root: dist.Store, attempt: int) -> dist.Store:
    return dist.PrefixStore(f"attempt/{attempt}", root)


def _rank_main(
    job: Job, placement: Placement, address: StoreAddress, attempt: int, *place: int
) -> int:
    if address.is_loopback:
        bind_collectives_to_loopback()
    return run_rank(job, placement, _attempt_store(address.connect(), attempt), *place)


class _Supervisor(elastic.SimpleElasticAgent):
    """Starts, monitors and stops ranks for the elastic agent, which numbers and restarts them.

    The agent's documented extension points have private names, such as `_start_workers`.
    """

    def __init__(self, job: Job, placement: Placement, max_restarts: int) -> None:
        self._job = job
        self._placement = placement
        self._rdzv_handler = _Rendezvous(placement)
        self._processes: dict[int, BaseProcess] = {}
        self.job_id = uuid.uuid4().hex if max_restarts else ""
        self._signal = 0
        self._finished = False
        self.failure: JobFailure | None = None
        spec = elastic.WorkerSpec(
            role="rank",
            local_world_size=placement.ranks,
            rdzv_handler=self._rdzv_handler,
            entrypoint=_rank_main,
            max_restarts=max_restarts,
            monitor_interval=0.05 if placement.launchers == 1 else 0.25,
        )
        super().__init__(spec)

    def on_signal(self, number: int, _frame: object) -> None:
        """Pass a stop signal on to the ranks. Without ranks, or at a second Ctrl-C, quit."""
        repeated = self._signal == number == signal.SIGINT
        self._signal = self._signal or number
        if repeated or not self._processes:
            raise Interrupted(number)
        self._signal_ranks(number)

    def _start_workers(self, worker_group: elastic.WorkerGroup) -> dict[int, Any]:
        rendezvous = self._rdzv_handler
        if rendezvous.attempt:
            allowed = worker_group.spec.max_restarts
            print(f"Restarting ({rendezvous.attempt} of {allowed}).", file=sys.stderr, flush=True)
        self.failure, self._finished = None, False
        for worker in worker_group.workers:
            place = (worker.global_rank, worker.world_size, worker.local_rank)
            self._processes[worker.global_rank] = start_rank_process(
                _rank_main,
                (self._job, self._placement, rendezvous.address, rendezvous.attempt, *place),
                {
                    "RANK": str(worker.global_rank),
                    "WORLD_SIZE": str(worker.world_size),
                    "LOCAL_RANK": str(worker.local_rank),
                    "HOOKLINE_RESTART_COUNT": str(rendezvous.attempt),
                    "HOOKLINE_JOB_ID": self.job_id,
                },
            )
        return dict(enumerate(process.pid for process in self._processes.values()))

    def _monitor_workers(self, worker_group: elastic.WorkerGroup) -> elastic.RunResult:
        store: Any = worker_group.store
        self.failure = self._find_failure(store)
        if self.failure:
            self._wait_for_exit(store, self.failure)
            if self._signal or not self.failure.is_restartable:
                raise SystemExit(self.failure.code)
            return elastic.RunResult(elastic.WorkerState.FAILED)
        if not self._finished and all(each.exitcode == 0 for each in self._processes.values()):
            self._finished = True
            store.add("finished", 1)
        if self._finished and store.add("finished", 0) == self._placement.launchers:
            return elastic.RunResult(elastic.WorkerState.SUCCEEDED, dict.fromkeys(self._processes))
        return elastic.RunResult(elastic.WorkerState.HEALTHY)

    def _find_failure(self, store: dist.Store) -> JobFailure | None:
        """Return the reported failure. If a rank died without reporting one, report its exit."""
        for rank, process in self._processes.items():
            if code := process.exitcode:
                return reported_failure(store) or report_failure(store, _exit_failure(rank, code))
        return reported_failure(store)

    def _wait_for_exit(self, store: dist.Store, failure: JobFailure) -> None:
        store.add("saw_failure", 1)
        if failure.is_interruption:
            self._signal_ranks(failure.code - 128)
        grace = _GRACE_AFTER_SIGNAL if failure.is_interruption else _GRACE_AFTER_FAILURE
        poll(lambda: not any(process.is_alive() for process in self._processes.values()), grace)
        if self._placement.launcher == 0:  # the store ends with this process
            poll(lambda: store.add("saw_failure", 0) == self._placement.launchers, 5)

    def _signal_ranks(self, number: int) -> None:
        for process in self._processes.values():
            if process.pid and process.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, number)

    def _stop_workers(self, worker_group: elastic.WorkerGroup, **_: Any) -> None:
        self._shutdown()

    def _shutdown(self, *_: Any, **__: Any) -> None:
        self._signal_ranks(signal.SIGKILL)
        for process in self._processes.values():
            process.join()
        self._processes = {}

    def _construct_event(self, state: str, source: EventSource, *_: Any, **__: Any) -> Event:
        return Event(state, source)  # torch's version asks DNS for the host's name every time


def _exit_failure(rank: int, code: int) -> JobFailure:
    if code > 0:
        return JobFailure(EXIT_FAILED, f"error: Rank {rank} exited with code {code}.")
    hint = " It may have run out of memory." if -code == signal.SIGKILL else ""
    name = signal.Signals(-code).name
    return JobFailure(EXIT_FAILED, f"error: Rank {rank} was killed by {name}.{hint}")
