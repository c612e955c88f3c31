"""The launcher process: torch's elastic agent, with graceful stops and one failure report."""

import logging
import os
import signal
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist
from torch.distributed.elastic.agent.server import api as elastic
from torch.distributed.elastic.events import Event, EventSource

from engine.utils.console import is_interactive
from engine.utils.errors import EXIT_FAILED
from engine.utils.launch_record import remove_launch_record
from engine.utils.signals import Interrupted, handle_stop_signals

from . import slurm
from .calls import remote_call
from .elastic_membership import ElasticRendezvous
from .failure import JobFailure, report_failure, reported_failure
from .membership import Rendezvous, round_store
from .output import caller_outputs
from .placement import Placement
from .processes import RankStarter, start_fork_server
from .rank import Job, RankPlace, run_rank
from .rendezvous import poll
from .watchdog import Watchdog

# The seconds that ranks get to close their files once the job is over. A save on a stop signal
# does not count against this: the job is over only when that is done.
_GRACE_AFTER_FAILURE = 3
_GRACE_AFTER_SIGNAL = 10
_SECONDS_FOR_REQUEUE = 130
_SECONDS_FOR_EXIT_BARRIER = 30  # all ranks have finished by then, so only a lost machine is late


def supervise(job: Job, placement: Placement, max_restarts: int, import_main: bool) -> Any:
    """Run this launcher's ranks to the end, and return rank 0's result if it is among them.

    Raises `SystemExit` unless the whole job succeeds.
    """
    start_fork_server()
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        call = stack.enter_context(remote_call(job.main_func, job.args, placement, import_main))
        connects = is_interactive() or not import_main
        outputs = stack.enter_context(caller_outputs()) if connects else []
        job = replace(job, main_func=call.function, args=call.args)
        _run(_Supervisor(job, placement, max_restarts, RankStarter(import_main, outputs)))
        return call.result()


def _run(supervisor: "_Supervisor") -> None:
    previous = handle_stop_signals(supervisor.on_signal)
    try:
        supervisor.run()
    except dist.DistError as error:
        _lost_machine_0(error).show()
        raise SystemExit(EXIT_FAILED) from None
    except Interrupted as end:  # the launchers may not have met yet, so each one asks
        slurm.requeue_after_time_limit(end.code)
        raise
    finally:
        if not supervisor.rendezvous.has_left:  # or it needs the record when it returns
            remove_launch_record(supervisor.rendezvous.history.job_id)
        for number, handler in previous.items():
            signal.signal(number, handler)


def _rank_main(job: Job, placement: Placement, round_number: int, place: RankPlace) -> int:
    store = round_store(place.master.connect(), round_number)
    # It is never stopped, since the exit handlers and the wait for threads may hang too.
    watchdog = Watchdog(job.hang_timeouts, store, place.rank, place.world_size).__enter__()
    code, _ = run_rank(job, placement, store, place)
    if not code:
        watchdog.mark_finished()
    return code


class _Supervisor(elastic.SimpleElasticAgent):
    """Starts, monitors and stops ranks for the elastic agent, which numbers and restarts them.

    The agent's documented extension points have private names, such as `_start_workers`.
    """

    def __init__(
        self, job: Job, placement: Placement, max_restarts: int, starter: RankStarter
    ) -> None:
        self._job = job
        self._starter = starter
        self._placement = placement
        self._max_restarts = max_restarts
        self.rendezvous = (
            ElasticRendezvous(placement)
            if placement.min_launchers
            else Rendezvous(placement, job.hang_timeouts.of_store, max_restarts > 0)
        )
        self._processes: dict[int, BaseProcess] = {}
        self._signal = self._counted = 0
        self._finished = False
        spec = elastic.WorkerSpec(
            role="rank",
            local_world_size=placement.ranks,
            rdzv_handler=self.rendezvous,
            entrypoint=_rank_main,
            max_restarts=sys.maxsize,  # `_restart_or_exit` decides
            monitor_interval=0.05 if placement.launchers == 1 else 0.25,
        )
        super().__init__(spec, _SECONDS_FOR_EXIT_BARRIER)

    def on_signal(self, number: int, _frame: object) -> None:
        """Pass a stop signal on to the ranks. Without ranks, or at a second Ctrl-C, quit."""
        repeated = self._signal == number == signal.SIGINT
        self._signal = self._signal or number
        if repeated or not self._processes:
            raise Interrupted(number)
        self._signal_ranks(number)

    def _start_workers(self, worker_group: elastic.WorkerGroup) -> dict[int, Any]:
        rendezvous = self.rendezvous
        history, counted_before = rendezvous.history, self._counted
        self._counted = history.counted
        if history.restarts:
            is_counted = history.counted > counted_before
            count = f" ({history.counted} of {self._max_restarts})" if is_counted else ""
            print(f"Restarting{count}.", file=sys.stderr, flush=True)
        self._finished, variables = False, rendezvous.variables()
        for worker in worker_group.workers:
            rank, size, index = worker.global_rank, worker.world_size, worker.local_rank
            place = RankPlace(rank, size, index, rendezvous.address)
            self._processes[rank] = self._starter.start(
                _rank_main,
                (self._job, self._placement, rendezvous.round, place),
                {"RANK": str(rank), "WORLD_SIZE": str(size), "LOCAL_RANK": str(index), **variables},
            )
        return dict(enumerate(process.pid for process in self._processes.values()))

    def _monitor_workers(self, worker_group: elastic.WorkerGroup) -> elastic.RunResult:
        store = self.rendezvous.store
        try:
            if self.rendezvous.watch():
                self._signal_ranks(signal.SIGTERM)
            if failure := self._find_failure(store):
                failure = self.rendezvous.review(failure, is_stopping=bool(self._signal))
            elif self._have_all_finished(store):
                ranks = dict.fromkeys(self._processes)
                return elastic.RunResult(elastic.WorkerState.SUCCEEDED, ranks)
        except dist.DistError as error:
            store, failure = dist.HashStore(), _lost_machine_0(error)
            failure = failure._replace(needs_restart=bool(self._placement.min_launchers))
            failure.show()
            self.rendezvous.disconnect()
        if not failure:
            return elastic.RunResult(elastic.WorkerState.HEALTHY)
        self._restart_or_exit(store, failure)
        return elastic.RunResult(elastic.WorkerState.FAILED)

    def _find_failure(self, store: dist.Store) -> JobFailure | None:
        """Return the reported failure. If a rank died without reporting one, report its exit."""
        for rank, process in self._processes.items():
            if code := process.exitcode:
                return reported_failure(store) or report_failure(store, _exit_failure(rank, code))
        return reported_failure(store)

    def _have_all_finished(self, store: dist.Store) -> bool:
        if not self._finished and all(each.exitcode == 0 for each in self._processes.values()):
            self._finished = True
            store.add("finished", 1)
        return self._finished and self.rendezvous.have_all_finished()

    def _restart_or_exit(self, store: dist.Store, failure: JobFailure) -> None:
        """Let the ranks end. Then return if they are to be restarted, or raise `SystemExit`."""
        history = self.rendezvous.history
        is_allowed = failure.is_restartable and history.counted < self._max_restarts
        restarts = (is_allowed or failure.needs_restart) and not self._signal
        if restarts and failure.fingerprint and failure.fingerprint in history.fingerprints:
            restarts = False
            message = (
                "The same error at the same iteration came twice, so the job is not restarted."
            )
            print(message, file=sys.stderr, flush=True)
        if failure.is_interruption:
            self._signal_ranks(failure.code - 128)
        if not restarts:
            with suppress(dist.DistError):
                self._leave_together(store, failure)
        grace = _GRACE_AFTER_SIGNAL if failure.is_interruption else _GRACE_AFTER_FAILURE
        poll(lambda: not any(process.is_alive() for process in self._processes.values()), grace)
        if self._signal or not restarts:
            raise SystemExit(failure.code)
        self.rendezvous.history = history.after(failure)

    def _leave_together(self, store: dist.Store, failure: JobFailure) -> None:
        # With KillOnBadExit, SLURM kills all tasks when one exits, so none may before the requeue.
        if store.add("requeue/claims", 1) == 1:
            slurm.requeue_after_time_limit(failure.code)
            store.set("requeue/done", "")
        poll(lambda: store.check(["requeue/done"]), _SECONDS_FOR_REQUEUE)
        store.add("leaving", 1)
        if self._placement.launcher == 0:  # the store ends with this process
            poll(lambda: store.add("leaving", 0) == len(self.rendezvous.members), 5)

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


def _lost_machine_0(error: dist.DistError) -> JobFailure:
    cause = str(error).partition("\n")[0]
    return JobFailure(EXIT_FAILED, f"error: Lost the connection to machine 0: {cause}")


def _exit_failure(rank: int, code: int) -> JobFailure:
    if code > 0:
        return JobFailure(EXIT_FAILED, f"error: Rank {rank} exited with code {code}.")
    hint = " It may have run out of memory." if -code == signal.SIGKILL else ""
    name = signal.Signals(-code).name
    return JobFailure(EXIT_FAILED, f"error: Rank {rank} was killed by {name}.{hint}")
