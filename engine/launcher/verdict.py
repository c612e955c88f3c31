"""How a job ends badly: said once, by whoever notices first, and known to all."""

import json
import signal
import sys
import time
import traceback
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from engine.utils import InputError
from engine.utils.errors import EXIT_BAD_INPUT, EXIT_FAILED, RunError
from engine.utils.signals import STOP_SIGNALS, Interrupted

from .rendezvous import poll


class Verdict(NamedTuple):
    """An exit code and the reason for it."""

    code: int
    message: str

    @classmethod
    def of_error(cls, error: BaseException, rank: int) -> "Verdict":
        notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
        if isinstance(error, Interrupted):
            return cls.of_signal(error.signal)
        if isinstance(error, InputError):
            return cls(EXIT_BAD_INPUT, f"error: {error}{notes}")
        if isinstance(error, RunError):
            return cls(EXIT_FAILED, f"error: {error}{notes}")
        if isinstance(error, SystemExit) and isinstance(error.code, int):
            return cls(error.code, f"Rank {rank} exited with code {error.code}.")
        text = "".join(traceback.format_exception(error)).rstrip()
        notes = "" if sys.version_info >= (3, 11) else notes  # newer tracebacks show them
        return cls(EXIT_FAILED, f"Rank {rank} failed:\n{text}{notes}")

    @classmethod
    def of_signal(cls, number: int) -> "Verdict":
        return cls(128 + number, f"Stopped by {signal.Signals(number).name}.")

    @property
    def is_interruption(self) -> bool:
        return self.code - 128 in STOP_SIGNALS

    @property
    def is_worth_a_restart(self) -> bool:
        return self.code != EXIT_BAD_INPUT and not self.is_interruption

    def show(self) -> None:
        with suppress(OSError):
            sys.stdout.flush()
            over_the_bar = "\r\033[K" if sys.stderr.isatty() else ""  # rank 0 may still show one
            print(over_the_bar + self.message, file=sys.stderr, flush=True)


def declare(store: dist.Store, verdict: Verdict) -> Verdict:
    """Show and record `verdict` unless there already is one. Returns the one that stands."""
    try:
        if store.add("verdict/claims", 1) > 1:
            # Leaving now could get the first claimant killed before it has spoken.
            poll(lambda: standing_verdict(store) is not None, 5)
            return standing_verdict(store) or verdict
    except dist.DistError:  # machine 0 is gone, so each rank speaks for itself
        verdict.show()
        return verdict
    verdict.show()
    with suppress(dist.DistError):
        store.set("verdict", json.dumps(verdict))
    return verdict


def standing_verdict(store: dist.Store) -> Verdict | None:
    """The job's verdict, if anyone has declared one."""
    return Verdict(*json.loads(store.get("verdict"))) if store.check(["verdict"]) else None


def yield_to_the_cause(error: BaseException) -> None:
    """If `error` only says that another rank is gone, leave time for the cause to be declared."""
    if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
        time.sleep(1)
