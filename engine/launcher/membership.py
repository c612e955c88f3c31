"""Joins the launchers at a job's start and after each failure, even one that has been replaced.

Each attempt is a round, with its own key prefix in the store. A round ends with a failure, so a
launcher that starts late finds the current one by skipping those that have one.
"""

import json
import math
import sys
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from engine.utils import InputError
from engine.utils.errors import EXIT_FAILED
from engine.utils.machines import Change

from .failure import JobFailure, report_failure, reported_failure
from .placement import Placement
from .rendezvous import StoreAddress, TimedStore, poll, wait_until

SECONDS_WITHOUT_HEARTBEAT = 10


class JobHistory(NamedTuple):
    """What a launcher that rejoins the job learns from the others.

    Attributes:
        counted: how many of the `restarts` count against `--max-restarts`.
        fingerprints: those of the last failure that counted, and of the failures since.
    """

    job_id: str
    restarts: int = 0
    counted: int = 0
    fingerprints: Sequence[str] = ()
    changes: Sequence[Change] = ()

    def after(self, failure: JobFailure) -> "JobHistory":
        """Return the history of the restart that follows `failure`."""
        counts = not failure.needs_restart
        fingerprints = [*(() if counts else self.fingerprints), failure.fingerprint]
        restarts, counted = self.restarts + 1, self.counted + counts
        return self._replace(restarts=restarts, counted=counted, fingerprints=fingerprints)


def round_store(root: dist.Store, number: int) -> dist.Store:
    return dist.PrefixStore(f"attempt/{number}", root)


def named(machines: Collection[int]) -> str:
    return f"machine{'s' * (len(machines) > 1)} {', '.join(map(str, sorted(machines)))}"


class Rendezvous(StaticTCPRendezvous):
    """The rendezvous of torch's elastic agent.

    Args:
        timeout: how long the store may be out of reach before it counts as lost.
        may_restart: whether the job has restarts. Only then is a lost machine 0 waited for.

    Attributes:
        round: the number of the current round.
        store: that round's store.
        members: the launchers that run ranks in it.
        has_left: the job goes on without this launcher.
    """

    def __init__(self, placement: Placement, timeout: float, may_restart: bool) -> None:
        super().__init__("", 0, placement.launcher, placement.launchers, "hookline", 0)
        self.address = StoreAddress.parse(placement.url)
        self.history = JobHistory(uuid.uuid4().hex)
        self.round = -1
        self.store: Any = None
        self.members = list(range(placement.launchers))
        self.has_left = False
        self._placement = placement
        self._store_timeout, self._seconds_refused = timeout, math.inf
        self._reconnects = may_restart and placement.launcher > 0
        self._has_met_earlier_job = False
        self._root: Any = None

    def next_rendezvous(self) -> RendezvousInfo:
        while True:
            try:
                store = self._next_round()
                if self._join():
                    index = self.members.index(self.rank)
                    where = RendezvousStoreInfo(self.address.host, self.address.port)
                    return RendezvousInfo(store, index, len(self.members), where)
            except dist.DistError:
                if not (self._reconnects or self._has_met_earlier_job):
                    raise
                self.disconnect()
                time.sleep(1)

    def disconnect(self) -> None:
        """Connect again for the next round. By then, machine 0 may host a new store."""
        self._root, self.round, self._has_met_earlier_job = None, -1, False

    def heartbeat(self) -> None:
        """Show that this launcher is alive. Call this every second or so."""
        self.store.add(f"heartbeat/{self.rank}", 1)

    def variables(self) -> dict[str, str]:
        """Return what the ranks' environment says about the job."""
        history = self.history
        return {"HOOKLINE_RESTART_COUNT": str(history.restarts), "HOOKLINE_JOB_ID": history.job_id}

    def watch(self) -> bool:
        """Call this while the ranks run. Returns true, once, if they are to save and stop."""
        self.heartbeat()
        return False

    def review(self, failure: JobFailure, is_stopping: bool) -> JobFailure:
        """Return the failure to act on. All launchers call this, and say if they got a signal."""
        return failure

    def has_failed(self) -> bool:
        return reported_failure(self.store) is not None

    def have_all_finished(self) -> bool:
        return self.store.add("finished", 0) == len(self.members)

    def _next_round(self) -> dist.Store:
        """Go to the next open round, and return its store as torch's agent needs it."""
        if self._root is None and self.rank == 0:
            self._root, self.address = self.address.serve()
        elif self._root is None:
            self._root = self.address.connect(self._seconds_refused)
        while True:
            self.round += 1
            store = round_store(self._root, self.round)
            self.store = TimedStore(store, self._store_timeout) if self.rank else store
            if self.has_failed():
                continue
            if self.store.add("finished", 0) < self.world_size:
                return store
            # A file may hold the rounds of an earlier job. A server that does is about to close.
            self._has_met_earlier_job = self.rank > 0

    def _join(self) -> bool:
        """Return whether all members have joined this round before it failed."""
        self._check_settings()
        if self.store.add(f"launcher/{self.rank}", 1) > 1:
            self._replace_lost_launcher(self.store)
            return False
        # Twice, since a launcher may be lost while it waits, and torch's agent would then block.
        if not (self._gather() and self._wait_for_all("ready")):
            return False
        records = self.store.multi_get([f"ready/{rank}" for rank in self.members])
        histories = [JobHistory(*json.loads(record)) for record in records]
        # Machine 0 has been in every round, unless it has just been replaced.
        history = (
            histories[0] if histories[0].restarts else max(histories, key=lambda h: h.restarts)
        )
        before = history.changes[-1][1] if history.changes else range(self.world_size)
        change = [(history.restarts, self.members)] if list(before) != self.members else []
        self.history = history._replace(changes=[*history.changes, *change])
        return True

    def _check_settings(self) -> None:
        minimum = self._placement.min_launchers
        own = f"--num-machines {self.world_size} --min-machines {minimum}"
        own = own if minimum else "no --min-machines"
        if (first := self._first_value("flags", own)) != own:
            raise InputError(f"This machine has {own}, and another has {first}. Give all the same.")

    def _first_value(self, key: str, value: str) -> str:
        """Return the first value that any launcher of this job has given for `key`."""
        root = TimedStore(self._root, self._store_timeout)
        return root.compare_set(key, "", value).decode()

    def _gather(self) -> bool:
        """Wait until `members` have joined. Returns whether this launcher goes on with them."""
        return self._wait_for_all("joined")

    def _wait_for_all(self, name: str) -> bool:
        keys = [f"{name}/{rank}" for rank in self.members]
        self.store.set(f"{name}/{self.rank}", json.dumps(self.history))
        self._wait(lambda: self.store.check(keys), lambda: self._missing(name, self.members))
        return self.store.check(keys)

    def _wait(self, ready: Callable[[], bool], awaited: Callable[[], str]) -> None:
        """Wait until `ready()`, or until the round has failed."""

        def is_decided() -> bool:
            self.heartbeat()
            return ready() or self.has_failed()

        wait_until(is_decided, awaited)

    def _missing(self, name: str, launchers: Iterable[int]) -> str:
        return named([rank for rank in launchers if not self.store.check([f"{name}/{rank}"])])

    def _replace_lost_launcher(self, store: dist.Store) -> None:
        """End the round in which this launcher's place is taken, unless its holder is alive."""
        print(f"Checking whether machine {self.rank} is still running.", file=sys.stderr)
        key = f"heartbeat/{self.rank}"
        beats = store.add(key, 0)

        def is_alive() -> bool:
            return store.add(key, 0) > beats

        poll(lambda: is_alive() or self.has_failed(), SECONDS_WITHOUT_HEARTBEAT)
        if is_alive():
            raise InputError(
                f"--machine-rank {self.rank} has already joined this job. Give each its own."
            )
        message = f"error: Machine {self.rank} was lost, and has been started again."
        report_failure(store, JobFailure(EXIT_FAILED, message))
