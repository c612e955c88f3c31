"""Ending every rank at the same iteration, on a hook's request or on a signal."""

import logging
import math
from collections.abc import Iterable

from engine import comm
from engine.launcher.stop_agreement import StopAgreement, make_stop_agreement
from engine.utils.signals import Interrupted, stop_signals

logger = logging.getLogger(__name__)

Request = tuple[int, str]  # the last iteration to run, and why


class Stopping:
    """A wish to stop that one rank has by the end of a step is known to all during the next.

    Attributes:
        request: this rank's own, which may not have reached the others yet.
        last_iter: the iteration after which training ends, as far as all ranks have agreed.
    """

    def __init__(self) -> None:
        self.request: Request | None = None
        self.last_iter: float = math.inf
        self.reason: str | None = None
        self._signal = 0
        self._agreement = StopAgreement()

    def ask(self, requests: Iterable[Request | None]) -> None:
        """Make the earliest of `requests` this rank's, unless it has an earlier one."""
        self.request = min(filter(None, [self.request, *requests]), default=None)

    def begin(self, max_iter: int) -> None:
        """Agree on what was asked before the first step. All ranks must call this."""
        self.last_iter, self.reason, self._signal = max_iter - 1, None, 0
        self._agreement = make_stop_agreement()
        self._agree()
        self._agreement.post(False)

    def listen(self) -> None:
        """Hear what the ranks posted after the previous step."""
        if self._agreement.anyone():
            self._agree()

    def speak(self, iteration: int) -> None:
        """Raise if the ranks agreed on a signal; else post this rank's wish for the next step."""
        if iteration >= self.last_iter:
            return
        if self._signal:
            raise Interrupted(self._signal, agreed=True)
        self._agreement.post(bool(self.request or stop_signals.received))

    def _agree(self) -> None:
        requests, signals = zip(
            *comm.all_gather((self.request, stop_signals.received)), strict=True
        )
        self._signal = max(signals)
        self.ask(requests)
        if self.request and self.reason is None and self.request[0] < self.last_iter:
            self.last_iter, self.reason = self.request
            logger.info("Stopping after iteration %d: %s", *self.request)
