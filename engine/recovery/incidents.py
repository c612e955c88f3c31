"""The list of what has gone wrong in a run, and `incidents.json`, which mirrors it."""

import json
import logging
import math
import os
from typing import Any

from engine import comm
from engine.utils.current_run import announce_write
from engine.utils.output_file import OutputFile

logger = logging.getLogger(__name__)

INCIDENTS_FILE = "incidents.json"

Incident = dict[str, Any]


class Incidents:
    """Every rank keeps the same list, and checkpoints hold it. Rank 0 logs and writes it."""

    def __init__(self, output_dir: str) -> None:
        self.records: list[Incident] = []
        writes = output_dir and comm.is_main_process()
        self._file = OutputFile.at(os.path.join(output_dir, INCIDENTS_FILE)) if writes else None

    def add(
        self,
        iteration: int,
        kind: str,
        action: str,
        message: str,
        *,
        is_logged: bool = False,
        **details: Any,
    ) -> None:
        """Record an incident. `message` says in a sentence or two what happened.

        Args:
            is_logged: an earlier launch has logged it, and then saved no checkpoint.
        """
        # JSON has no NaN or infinity, and `float` reads their names.
        details = {k: str(v) if _is_non_finite(v) else v for k, v in details.items()}
        record = {"iteration": iteration, "kind": kind, "action": action, **details}
        self.records.append(record | {"message": message})
        if comm.is_main_process() and not is_logged:
            logger.warning("Iteration %d: %s", iteration, message)
        if self._file:
            announce_write(self._file.path)
            self._file.append(_lines(self.records[-1:]))

    def of_kind(self, kind: str) -> list[Incident]:
        return [record for record in self.records if record["kind"] == kind]

    def rewrite_file(self) -> None:
        """Drop the lines that are newer than the checkpoint. Their steps will be made again."""
        if self._file:
            text = _lines(self.records)
            self._file.edit(lambda _: text)

    def state_dict(self) -> dict[str, Any]:
        return {"records": list(self.records)} if self.records else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.records = list(state.get("records", ()))


def _is_non_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _lines(records: list[Incident]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
