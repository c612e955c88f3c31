"""`Recovery`, which applies the policies that a run has asked for."""

import os
from typing import Any

from engine.data.feed import Feed
from engine.loop.step_recovery import StepRecovery
from engine.protocols import Stateful

from .bad_samples import BadSamples, suggest_key
from .incidents import Incidents


class Recovery(StepRecovery):
    """What a `SimpleTrainer` does about bad steps. The arguments are the `RECOVERY` keys.

    Args:
        output_dir: where `incidents.json` is written; nowhere if it is empty.
    """

    def __init__(
        self,
        output_dir: str = "",
        *,
        non_finite: str = "stop",
        spike_sigmas: float = 0.0,
        max_skips: int = 20,
        rollbacks: int = 0,
        bad_samples: int = 0,
        out_of_memory: str = "stop",
    ) -> None:
        self.incidents = Incidents(os.fspath(output_dir))
        self._bad_samples = BadSamples(self.incidents, bad_samples) if bad_samples else None

    def watch(self, feed: Feed) -> None:
        if self._bad_samples:
            self._bad_samples.watch(feed)

    def share_bad_samples(self) -> None:
        if self._bad_samples:
            self._bad_samples.share()

    def start(self, trainer: Any) -> None:
        self.incidents.rewrite_file()
        if self._bad_samples:
            self._bad_samples.start(trainer)
        else:
            trainer._step_context.loading.on_error = lambda error: suggest_key(trainer, error)

    def before_step(self) -> None:
        if self._bad_samples:
            self._bad_samples.before_step()

    def after_load(self) -> None:
        if self._bad_samples:
            self._bad_samples.after_load()

    def end_step(self) -> bool:
        if self._bad_samples:
            self._bad_samples.end_step()
        return True

    def _parts(self) -> dict[str, Stateful]:
        return {"incidents": self.incidents}

    def state_dict(self) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self._parts().items()}
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state.get(name, {}))
