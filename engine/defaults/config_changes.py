"""Compares the config of a resumed run with the one in its checkpoint."""

import logging
from typing import Any

import yaml
from tabulate import tabulate

from engine.config import CfgNode, differences
from engine.run.config_files import redacted_dump
from engine.utils import InputError
from engine.utils.explaining import is_explaining
from engine.utils.urls import redact_urls

logger = logging.getLogger(__name__)

# These keys determine what the saved tensors mean. A change of shapes is caught on loading.
_FIXED = ("MODEL.META_ARCHITECTURE", "SOLVER.OPTIMIZER")


def config_state(cfg: CfgNode, scaled_to: int) -> dict[str, Any]:
    """Return the record of the config that a checkpoint stores."""
    return {"text": redacted_dump(cfg), "scaled_to": scaled_to}


def review_changes(saved: dict[str, Any], current: dict[str, Any]) -> None:
    """Log how two `config_state`s differ, and raise for a change that cannot take effect."""
    # A checkpoint of version 0.1 has whole URLs.
    changes = differences(*(redact_urls(yaml.safe_load(s["text"])) for s in (saved, current)))
    changes = [row for row in changes if not (is_explaining() and row[0] == "OUTPUT_DIR")]
    table = (
        tabulate(changes, ["key", "checkpoint", "now"], disable_numparse=True) if changes else ""
    )
    fixed = [key for key, old, new in changes if key in _FIXED and old.lower() != new.lower()]
    if fixed:
        raise InputError(
            f"A run cannot resume with another {' or '.join(fixed)}.\n{table}\n"
            "Undo that or, to keep only the weights, start a new run with MODEL.WEIGHTS."
        )
    then, now = saved["scaled_to"], current["scaled_to"]
    if 0 not in (then, now) and then != now:
        raise InputError(
            f"The run was scaled to {then} ranks, which cannot change. Set "
            f"SOLVER.SCALE_TO_WORLD_SIZE {then}, as default_setup does on --resume."
        )
    if changes:
        logger.warning("The config has changed since the checkpoint:\n%s", table)
