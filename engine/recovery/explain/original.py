"""What a run folder says about one iteration: where to replay it from, and what its loss was."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from engine.checkpoint.serialization import from_plain
from engine.checkpoint.sources import RESUMABLE, Source
from engine.loop.saved_state import find_base
from engine.utils import InputError, PathManager, read_text
from engine.utils.file_io import list_folder

from ..incidents import INCIDENTS_FILE, Incident

logger = logging.getLogger(__name__)

_FINAL, _INITIAL = "model_final.pth", "model_initial.pth"
_OF_A_BAD_STEP = ("non_finite", "spike", "rollback")


@dataclass
class Original:
    """An iteration as the run made it.

    Attributes:
        checkpoint: the path of the one to replay from, or `""` for the run's start.
        loss: None if the folder no longer has it.
        objective: the one that `loss` is of, or `""` for their total.
    """

    checkpoint: str
    world_size: int
    loss: float | None
    objective: str


def read_original(folder: str, iteration: int) -> Original:
    """Read the run in `folder`. Of the steps with this number, prefer the last that went wrong."""
    launches = _read_lines(os.path.join(folder, "launches.json")) if folder else []
    if not launches:
        raise InputError(f"OUTPUT_DIR is {folder!r}, which has no run to explain. Give the run's.")
    incidents = _read_lines(os.path.join(folder, INCIDENTS_FILE))
    rollbacks, incident = _find_step(incidents, iteration)
    numbered = _numbered_checkpoints(folder)
    final = next(_states(folder, [_FINAL], rollbacks), None)

    earlier = [name for at, name in reversed(numbered) if at < iteration]
    path, state = next(_states(folder, earlier, rollbacks), ("", {"iteration": -1}))
    if final and state["iteration"] <= (end := final[1]["iteration"]) < iteration:
        went_on = launches[-1]["iteration"] > end or numbered[-1][0] > end
        if not went_on:
            raise past_the_end(iteration, end)
        path = final[0]
    if rollbacks and not path:
        raise InputError(
            f"Iteration {iteration} came after rollback {rollbacks}, and cannot be replayed: the "
            "checkpoints between the two have been replaced or removed."
        )
    launch = [launches[0], *(each for each in launches if each["iteration"] <= iteration)][-1]
    if "loss" in incident:
        loss: float | None = float(incident["loss"])
    else:
        later = [name for at, name in numbered if at >= iteration]
        loss = _saved_loss(next(_states(folder, later, rollbacks), final), iteration)
    return Original(path, launch["world_size"], loss, incident.get("objective", ""))


def past_the_end(iteration: int, last: int) -> InputError:
    return InputError(f"Cannot explain iteration {iteration}: the run's last one is {last}.")


def _find_step(incidents: list[Incident], iteration: int) -> tuple[int, Incident]:
    """Return how many rollbacks came before the step, and its incident if it has one."""
    rollbacks, latest, found = 0, 0, None
    for incident in incidents:
        if incident["iteration"] == iteration and incident["kind"] in _OF_A_BAD_STEP:
            found = found if found and found[0] == rollbacks else (rollbacks, incident)
        if incident["kind"] == "rollback":
            rollbacks += 1
            latest = rollbacks if incident["checkpoint"] < iteration else latest
    stops = [each["iteration"] for each in incidents if each["action"] == "stop"]
    if stops and not found and stops[-1] < iteration:
        raise past_the_end(iteration, stops[-1])
    return found or (latest, {})


def _numbered_checkpoints(folder: str) -> list[tuple[int, str]]:
    matches = filter(None, map(RESUMABLE.fullmatch, list_folder(folder)))
    return [(-1, _INITIAL), *sorted((int(m[1]), m[0]) for m in matches if m[1] != "final")]


def _states(folder: str, names: Iterable[str], rollbacks: int) -> Iterator[tuple[str, Any]]:
    """Yield the path and the trainer's state of the good checkpoints with that many `rollbacks`."""
    for path in filter(PathManager.exists, (os.path.join(folder, name) for name in names)):
        try:
            content = Source(path).read(Source(path).local_path())
        except InputError as error:
            logger.warning("%s The replay does without it.", error)
            continue
        if state := next(filter(None, map(find_base, content.values())), None):
            records = from_plain(state.get("recovery", {})).get("incidents", {}).get("records", ())
            if sum(record["kind"] == "rollback" for record in records) == rollbacks:
                yield path, state


def _saved_loss(checkpoint: tuple[str, Any] | None, iteration: int) -> float | None:
    history = from_plain(checkpoint[1]["ranks"][0].get("history/total_loss")) if checkpoint else {}
    entries = history["entries"].tolist() if history else ()
    return {at: loss for loss, at in entries}.get(iteration)


def _read_lines(path: str) -> list[dict[str, Any]]:
    records = []
    for line in read_text(path, errors="replace").splitlines() if PathManager.isfile(path) else ():
        with suppress(ValueError):  # a kill may have cut the line short
            records.append(json.loads(line))
    return records
