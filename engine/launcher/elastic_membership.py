"""The rendezvous of a job with `--min-machines`, whose machines may differ from round to round.

Machine 0's launcher decides. It chooses a round's members, and watches their heartbeats. It ends
the round when one of them is silent or another machine has joined. A rank cannot tell a lost
machine from a crash, so after any failure machine 0 also finds out which members are left.
"""

import json
import math
import sys
import time

from engine.utils import InputError
from engine.utils.errors import EXIT_BAD_INPUT, EXIT_FAILED
from engine.utils.machines import MACHINES_VARIABLE, Machines

from .failure import JobFailure, explain_interruption, report_failure
from .membership import SECONDS_WITHOUT_HEARTBEAT, Rendezvous, named
from .placement import Placement
from .rendezvous import poll

_SECONDS_TO_JOIN = 30  # for an expected machine, once there are enough without it
_SECONDS_TO_START = 30  # a launcher has no heartbeat while its fork server imports torch
_SECONDS_REFUSED = 60  # after which a closed port on machine 0 means that there is no job


class ElasticRendezvous(Rendezvous):
    """Starts a round with those that have joined, once they are enough."""

    def __init__(self, placement: Placement) -> None:
        super().__init__(placement, 2 * SECONDS_WITHOUT_HEARTBEAT, may_restart=True)
        self._seconds_refused = _SECONDS_REFUSED
        self._expected = set(self.members)
        self._ranks: list[int] = []
        self._silences: dict[int, tuple[int, float]] = {}  # each member's beats, and seconds since
        self._checked_at = time.monotonic()
        self._has_interrupted = False
        self._is_new = True  # it had no ranks in the previous round

    def variables(self) -> dict[str, str]:
        history, minimum = self.history, self._placement.min_launchers
        machines = Machines(history.job_id, minimum, self._ranks, history.changes)
        return super().variables() | {MACHINES_VARIABLE: json.dumps(machines)}

    # Before the ranks start

    def _check_settings(self) -> None:
        super()._check_settings()
        if (planned := self._planned_ranks(self.rank)) != self._placement.ranks:
            raise InputError(
                f"Machine {self.rank} has {self._placement.ranks} ranks, and the job has planned "
                f"for {planned}. Change --num-gpus, or start the job again with --resume."
            )

    def _planned_ranks(self, machine: int) -> int:
        """Return the ranks of `machine`. If it has never joined, they are fixed at this one's."""
        return int(self._first_value(f"ranks/{machine}", str(self._placement.ranks)))

    def _gather(self) -> bool:
        self.members, self._silences, self._has_interrupted = [], {}, False
        store = self.store
        store.set(f"joined/{self.rank}", "")
        if self.rank == 0:
            self._choose_members()
        self._wait(lambda: store.check(["members"]), self._absent)
        if self.has_failed():
            return False
        self.members, self._ranks = json.loads(store.get("members"))
        if self.rank not in self.members:
            self._is_new = True
            self._wait(self.have_all_finished, lambda: "the job to save and restart")
            if self.have_all_finished():
                print("The job has finished without this machine.", file=sys.stderr)
                raise SystemExit(0)
        return self.rank in self.members

    def _choose_members(self) -> None:
        everyone, minimum = range(self.world_size), self._placement.min_launchers
        self._wait(lambda: len(self._joined()) >= minimum, self._absent)
        poll(lambda: self._expected <= self._joined() or self.has_failed(), _SECONDS_TO_JOIN)
        ranks = [self._planned_ranks(machine) for machine in everyone]
        self.store.set("members", json.dumps([sorted(self._joined()), ranks]))

    def _joined(self) -> set[int]:
        return {each for each in range(self.world_size) if self.store.check([f"joined/{each}"])}

    def _absent(self) -> str:
        return self._missing("joined", range(self.world_size))

    # While they run

    def heartbeat(self) -> None:
        super().heartbeat()
        if self.rank > 0:
            return
        # Limited, so that the time for which this launcher was suspended does not count.
        elapsed, self._checked_at = min(time.monotonic() - self._checked_at, 1), time.monotonic()
        for member in self.members:
            beats = self.store.add(f"heartbeat/{member}", 0)
            before, seconds = self._silences.get(member, (0, 0.0))
            self._silences[member] = beats, seconds + elapsed if beats == before else 0.0
        if (silent := self._silent()) and not self.has_failed():
            message = f"error: Lost {named(silent)}: no answer for {SECONDS_WITHOUT_HEARTBEAT} s."
            report_failure(self.store, JobFailure(EXIT_FAILED, message, needs_restart=True))

    def _silent(self) -> set[int]:
        def limit(member: int) -> int:
            is_running = self.store.check([f"running/{member}"])
            return SECONDS_WITHOUT_HEARTBEAT if is_running else _SECONDS_TO_START

        return {each for each, (_, seconds) in self._silences.items() if seconds > limit(each)}

    def watch(self) -> bool:
        self.store.set(f"running/{self.rank}", "")
        super().watch()
        if self.rank > 0 or self._has_interrupted:
            return False
        if waiting := self._joined() - set(self.members):
            print(f"Taking in {named(waiting)}, after a save.", file=sys.stderr, flush=True)
            explain_interruption(self.store, f"Stopped to take in {named(waiting)}.")
            self._has_interrupted = True
        return self._has_interrupted

    def have_all_finished(self) -> bool:
        if (have_finished := super().have_all_finished()) and self._has_interrupted:
            time.sleep(1)  # so that the machine that waits sees it before the store closes
        return have_finished

    # After a failure

    def review(self, failure: JobFailure, is_stopping: bool) -> JobFailure:
        # A machine that has joined a running job may lack its data, or have another config.
        is_unfit = failure.code == EXIT_BAD_INPUT and self._is_new and self.history.restarts > 0
        is_stopping, self._is_new = is_stopping or is_unfit, False
        self.store.set(f"{'stops' if is_stopping else 'stays'}/{self.rank}", "")

        def is_decided() -> bool:
            self.heartbeat()
            if self.rank == 0:
                self._decide(failure)
            return self.store.check(["outcome"])

        poll(is_decided, math.inf)
        outcome = JobFailure(*json.loads(self.store.get("outcome")))
        self.has_left = is_stopping and outcome.needs_restart and self.rank > 0
        if self.has_left:
            print("The job goes on without this machine, which may rejoin it.", file=sys.stderr)
        return failure if is_stopping else outcome

    def _decide(self, failure: JobFailure) -> None:
        """Publish the outcome, if each member has answered or is silent."""
        waiting = self._joined() - set(self.members)
        staying, stopping = (
            {member for member in self.members if self.store.check([f"{answer}/{member}"])}
            for answer in ("stays", "stops")
        )
        if staying | stopping | self._silent() != set(self.members):
            return
        self._expected = staying | waiting
        has_changed = self._expected != set(self.members)
        if 0 in staying and (stopping if failure.code == EXIT_BAD_INPUT else has_changed):
            failure = failure._replace(fingerprint="", needs_restart=True)
        self.store.set("outcome", json.dumps(failure))
