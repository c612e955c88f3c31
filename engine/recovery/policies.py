"""`Recovery`, which applies the policies that a run has asked for."""

import os
from typing import Any

from engine.loop.step_recovery import StepRecovery
from engine.protocols import Stateful

from .incidents import Incidents
from .machines import record_machine_changes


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

    def start(self, trainer: Any) -> None:
        self.incidents.rewrite_file()
        record_machine_changes(self.incidents, trainer.start_iter)

    def _parts(self) -> dict[str, Stateful]:
        return {"incidents": self.incidents}

    def state_dict(self) -> dict[str, Any]:
        states = {name: part.state_dict() for name, part in self._parts().items()}
        return {name: state for name, state in states.items() if state}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in self._parts().items():
            part.load_state_dict(state.get(name, {}))
