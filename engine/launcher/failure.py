"""Reports a job's failure once. The first process to notice records it in the job's store."""

import hashlib
import json
import re
import signal
import sys
import traceback
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from engine import comm
from engine.utils import InputError
from engine.utils.errors import EXIT_BAD_INPUT, EXIT_FAILED, RestartNeeded, RunError
from engine.utils.machines import job_machines
from engine.utils.notes import note_exhausted_resource, notes_of
from engine.utils.signals import STOP_SIGNALS, Interrupted

from .rendezvous import poll


class JobFailure(NamedTuple):
    """An exit code and the reason for it.

    Attributes:
        fingerprint: equal for the same exception at the same iteration; empty for other failures.
        needs_restart: the job restarts whatever `--max-restarts` is, and that is not counted.
    """

    code: int
    message: str
    fingerprint: str = ""
    needs_restart: bool = False

    @classmethod
    def from_exception(cls, error: BaseException, rank: int) -> "JobFailure":
        if isinstance(error, OtherRankFailed):
            return error.failure
        note_exhausted_resource(error)
        notes = "".join(f"\n{note}" for note in notes_of(error))
        if isinstance(error, Interrupted):
            return cls(128 + error.signal, f"Stopped by {signal.Signals(error.signal).name}.")
        if isinstance(error, InputError):
            return cls(EXIT_BAD_INPUT, f"error: {error}{notes}")
        if isinstance(error, RunError):
            needs_restart = isinstance(error, RestartNeeded)
            return cls(EXIT_FAILED, f"error: {error}{notes}", _fingerprint(error), needs_restart)
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            return cls(error.code, f"Rank {rank} exited with code {error.code}.")
        text = "".join(traceback.format_exception(error)).rstrip()
        notes = "" if sys.version_info >= (3, 11) else notes  # newer tracebacks show them
        return cls(EXIT_FAILED, f"Rank {rank} failed:\n{text}{notes}", _fingerprint(error))

    @property
    def is_interruption(self) -> bool:
        return self.code - 128 in STOP_SIGNALS

    @property
    def is_restartable(self) -> bool:
        return self.code != EXIT_BAD_INPUT and not self.is_interruption

    def show(self) -> None:
        with suppress(OSError):
            sys.stdout.flush()
            clear_line = "\r\033[K" if sys.stderr.isatty() else ""  # it may hold a progress bar
            print(clear_line + self.message, file=sys.stderr, flush=True)


class OtherRankFailed(SystemExit):
    """Raised on the ranks that stop with the one that failed."""

    def __init__(self, failure: JobFailure) -> None:
        super().__init__(failure.code)
        self.failure = failure


def set_iteration(error: BaseException, iteration: int) -> None:
    """Record the iteration at which `error` ended training."""
    vars(error).setdefault("_hookline_iteration", iteration)


def _fingerprint(error: BaseException) -> str:
    iteration = vars(error).get("_hookline_iteration")
    if isinstance(error, RestartNeeded):
        return ascii((iteration, comm.get_world_size(), error.change))
    if iteration is None or _is_peer_failure(error):
        return ""
    place = traceback.format_tb(error.__traceback__)[-1:]
    text = re.sub(r"0x[0-9a-f]+|\d+", "", str(error))  # without addresses and process ids
    described = ascii((iteration, comm.get_world_size(), type(error).__name__, place, text))
    return hashlib.sha256(described.encode()).hexdigest()


def report_failure(store: dist.Store, failure: JobFailure) -> JobFailure:
    """Print and record `failure`, unless one is already recorded. Returns the first one."""
    try:
        if store.add("failure/claims", 1) > 1:
            # Exiting now could get the first reporter killed before it has printed its message.
            poll(lambda: reported_failure(store) is not None, 5)
            if first := reported_failure(store):
                return first
        if failure.is_interruption and store.check(["interruption"]):
            failure = failure._replace(message=store.get("interruption").decode())
    except dist.DistError:  # machine 0 is gone, so each rank prints its own failure
        failure.show()
        return failure
    failure.show()
    with suppress(dist.DistError):
        store.set("failure", json.dumps(failure))
    return failure


def explain_interruption(store: dist.Store, message: str) -> None:
    """Have `message` shown in place of the name of the signal that the launcher will send."""
    store.set("interruption", message)


def reported_failure(store: dist.Store) -> JobFailure | None:
    """Return the failure recorded in `store`, or None."""
    return JobFailure(*json.loads(store.get("failure"))) if store.check(["failure"]) else None


def wait_if_peer_failure(error: BaseException, store: dist.Store) -> None:
    """If `error` only means that another rank died, wait so that its failure is reported first."""
    if _is_peer_failure(error):
        with suppress(dist.DistError):  # machine 0 takes its time to declare another one lost
            poll(lambda: reported_failure(store) is not None, 15 if job_machines() else 1)


def _is_peer_failure(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or "gloo" in str(error).lower()
