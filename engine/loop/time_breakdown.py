"""The line at the end of training that says where the time went, and what to try.

Each rank describes its own time, so no collective is needed.
"""

import logging
from time import perf_counter

from engine import comm

from .communication_timer import CommunicationTimer
from .data_failure import LoadGuard
from .dispatcher import HookDispatcher
from .stop import StopController

logger = logging.getLogger(__name__)

_NOTABLE_SHARE = 0.2
_TUNE = "`tools/benchmark.py --task tune --output FILE.yaml` finds faster settings for a config"
_ADVICE = {
    "data": "Data stands out: try more loader workers (DATALOADER.NUM_WORKERS), and measure the "
    "loader with `tools/benchmark.py --task data`.",
    "communication": f"Communication, with any wait for a slower rank, stands out: {_TUNE}.",
    "compute": f"Compute stands out: {_TUNE}.",
    "compute and communication": f"Compute and communication stand out: {_TUNE}.",
}


class TimeBreakdown:
    """Divides the time since `start` into parts. Compute is what the other parts leave."""

    def __init__(self, hooks: HookDispatcher, loading: LoadGuard, stopping: StopController) -> None:
        self._hooks, self._loading, self._stopping = hooks, loading, stopping
        self.communication = CommunicationTimer(enabled=False)

    def start(self, is_sharded: bool) -> None:
        """A sharded strategy communicates throughout the step, which cannot be timed apart."""
        self.communication = CommunicationTimer(comm.get_world_size() > 1 and not is_sharded)
        self._started_at, self._earlier = perf_counter(), self._hooks.seconds_by_hook()
        self._loading.seconds = self._stopping.waited_seconds = 0.0

    def log(self) -> None:
        """Log each part's share, and advice if one stands out."""
        averaging = self.communication.seconds()
        total, spent = perf_counter() - self._started_at, self._hooks.seconds_by_hook()
        by_hook = {key: seconds - self._earlier.get(key, 0) for key, seconds in spent.items()}
        in_hooks = dict.fromkeys(("hooks", "saves", "evaluation"), 0.0)
        advice = dict(_ADVICE)
        # The slowest hook of each part comes last, so its advice is kept.
        for key, hook in sorted(self._hooks.hooks.items(), key=lambda item: by_hook[item[0]]):
            in_hooks[hook._timed_as] += by_hook[key]
            advice[hook._timed_as] = hook._speed_advice()

        data = self._loading.seconds
        in_steps = self._divide(max(total - data - sum(in_hooks.values()), 0), averaging)
        shares = {name: s / total for name, s in ({"data": data} | in_steps | in_hooks).items()}
        listed = ", ".join(f"{name} {share:.0%}" for name, share in shares.items())
        logger.info("Time spent: %s of %.1f s.%s", listed, total, _choose(advice, shares))

    def _divide(self, seconds: float, averaging: float | None) -> dict[str, float]:
        if comm.get_world_size() == 1:
            return {"compute": seconds}
        if averaging is None:
            return {"compute and communication": seconds}
        communication = min(self._stopping.waited_seconds + averaging, seconds)
        return {"compute": seconds - communication, "communication": communication}


def _choose(advice: dict[str, str], shares: dict[str, float]) -> str:
    """Return the advice for the largest overhead that has any, or else for a dominant compute."""
    for name in sorted(shares, key=lambda name: ("compute" in name, -shares[name])):
        if advice.get(name) and shares[name] >= (0.5 if "compute" in name else _NOTABLE_SHARE):
            return f" {advice[name]}"
    return ""
