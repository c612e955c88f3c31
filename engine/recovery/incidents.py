"""The list of what has gone wrong in a run, and `incidents.json`, which mirrors it."""

import json
import logging
import math
import os
from collections.abc import Callable
from typing import Any

from engine import comm
from engine.utils.current_run import announce_write
from engine.utils.errors import tolerate_errors
from engine.utils.file_io import write_text
from engine.utils.output_file import OutputFile

logger = logging.getLogger(__name__)

INCIDENTS_FILE = "incidents.json"

Incident = dict[str, Any]


class Incidents:
    """Every rank keeps the same list, and checkpoints hold it. Rank 0 logs and writes it.

    Attributes:
        add_pending: adds the incidents that are still on the device, so that all are in order.
    """

    def __init__(self, output_dir: str) -> None:
        self.records: list[Incident] = []
        self.add_pending: Callable[[], None] = lambda: None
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
            is_logged: an earlier launch has logged it. So has the error, if the action is `stop`.
        """
        self.add_pending()
        # JSON has no NaN or infinity, and `float` reads their names.
        details = {k: str(v) if _is_non_finite(v) else v for k, v in details.items()}
        record = {"iteration": iteration, "kind": kind, "action": action, **details}
        self.records.append(record | {"message": message})
        if comm.is_main_process() and not (is_logged or action == "stop"):
            logger.warning("Iteration %d: %s", iteration, message)
        if self._file:
            announce_write(self._file.path)
            self._file.append(_lines(self.records[-1:]))

    def of_kind(self, kind: str) -> list[Incident]:
        return [record for record in self.records if record["kind"] == kind]

    def rewrite_file(self, create: bool) -> None:
        """Drop the lines that are newer than the checkpoint. Their steps will be made again.

        Args:
            create: leave a file even if it is empty.
        """
        if self._file:
            text = _lines(self.records)
            self._file.edit(lambda _: text)
            if create and not text:
                with tolerate_errors(f"Cannot write {self._file.path}"):
                    write_text(self._file.path, "")

    def state_dict(self) -> dict[str, Any]:
        self.add_pending()
        return {"records": list(self.records)} if self.records else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.records = list(state.get("records", ()))


def _is_non_finite(value: object) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _lines(records: list[Incident]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
