"""Joins the launchers at a job's start and after each failure, even one that has been replaced.

Each attempt is a round, with its own key prefix in the store. A round ends with a failure, so a
launcher that starts late finds the current one by skipping those that have one.
"""

import json
import sys
import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from engine.utils import InputError
from engine.utils.errors import EXIT_FAILED

from .failure import JobFailure, report_failure, reported_failure
from .placement import Placement
from .rendezvous import StoreAddress, TimedStore, poll, wait_until

_SECONDS_WITHOUT_HEARTBEAT = 10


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

    def after(self, failure: JobFailure) -> "JobHistory":
        """Return the history of the restart that follows `failure`."""
        counts = not failure.needs_restart
        fingerprints = [*(() if counts else self.fingerprints), failure.fingerprint]
        return JobHistory(self.job_id, self.restarts + 1, self.counted + counts, fingerprints)


def round_store(root: dist.Store, number: int) -> dist.Store:
    return dist.PrefixStore(f"attempt/{number}", root)


class Rendezvous(StaticTCPRendezvous):
    """The rendezvous of torch's elastic agent.

    Args:
        timeout: how long the store may be out of reach before it counts as lost.
        may_restart: whether the job has restarts. Only then is a lost machine 0 waited for.

    Attributes:
        round: the number of the current round.
        store: that round's store.
    """

    def __init__(self, placement: Placement, timeout: float, may_restart: bool) -> None:
        super().__init__("", 0, placement.launcher, placement.launchers, "hookline", 0)
        self.address = StoreAddress.parse(placement.url)
        self.history = JobHistory(uuid.uuid4().hex)
        self.round = -1
        self.store: Any = None
        self._store_timeout = timeout
        self._reconnects = may_restart and placement.launcher > 0
        self._has_met_earlier_job = False
        self._root: dist.Store | None = None

    def next_rendezvous(self) -> RendezvousInfo:
        while True:
            try:
                store = self._next_round()
                if self._join(self.store):
                    where = RendezvousStoreInfo(self.address.host, self.address.port)
                    return RendezvousInfo(store, self.rank, self.world_size, where)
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

    def _next_round(self) -> dist.Store:
        """Go to the next open round, and return its store as torch's agent needs it."""
        if self._root is None and self.rank == 0:
            self._root, self.address = self.address.serve()
        elif self._root is None:
            self._root = self.address.connect()
        while True:
            self.round += 1
            store = round_store(self._root, self.round)
            self.store = TimedStore(store, self._store_timeout) if self.rank else store
            if reported_failure(self.store):
                continue
            if self.store.add("finished", 0) < self.world_size:
                return store
            # A file may hold the rounds of an earlier job. A server that does is about to close.
            self._has_met_earlier_job = self.rank > 0

    def _join(self, store: dist.Store) -> bool:
        """Return whether all launchers have joined this round before it failed."""
        if store.add(f"launcher/{self.rank}", 1) > 1:
            self._replace_lost_launcher(store)
            return False
        # Twice, since a launcher may be lost while it waits, and torch's agent would then block.
        if not (self._wait_for_all(store, "joined") and self._wait_for_all(store, "ready")):
            return False
        records = store.multi_get([f"ready/{rank}" for rank in range(self.world_size)])
        histories = [JobHistory(*json.loads(record)) for record in records]
        self.history = max(histories, key=lambda history: history.restarts)
        return True

    def _wait_for_all(self, store: dist.Store, name: str) -> bool:
        keys = [f"{name}/{rank}" for rank in range(self.world_size)]
        store.set(keys[self.rank], json.dumps(self.history))

        def is_decided() -> bool:
            self.heartbeat()
            return store.check(keys) or reported_failure(store) is not None

        def missing() -> str:
            ranks = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
            return f"machine{'s' * (len(ranks) > 1)} {', '.join(ranks)}"

        wait_until(is_decided, missing)
        return store.check(keys)

    def _replace_lost_launcher(self, store: dist.Store) -> None:
        """End the round in which this launcher's place is taken, unless its holder is alive."""
        print(f"Checking whether machine {self.rank} is still running.", file=sys.stderr)
        key = f"heartbeat/{self.rank}"
        beats = store.add(key, 0)

        def is_alive() -> bool:
            return store.add(key, 0) > beats

        poll(lambda: is_alive() or reported_failure(store) is not None, _SECONDS_WITHOUT_HEARTBEAT)
        if is_alive():
            raise InputError(
                f"--machine-rank {self.rank} has already joined this job. Give each its own."
            )
        message = f"error: Machine {self.rank} was lost, and has been started again."
        report_failure(store, JobFailure(EXIT_FAILED, message))
