"""Hookline's config keys for a Detectron2 script, which are kept apart from the script's config."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from engine.config import CfgNode, get_cfg
from engine.utils import InputError

_SETUP = "a script that calls default_setup"
_DDP = "a script that uses DefaultTrainer or calls create_ddp_model"
_WRITER = "a trainer with a PeriodicWriter"

# The keys, or their sections, that the runner can apply, each with what it needs for that.
SUPPORTED = {
    "HOOKS": "a trainer that registers hooks",
    "WRITERS": _WRITER,
    "LOG_PERIOD": _WRITER,
    "IMPORTS": _SETUP,
    "DETERMINISTIC": _SETUP,
    "FLOAT32_PRECISION": _SETUP,
    "NUM_THREADS": _SETUP,
    "KEEP_FREED_MEMORY": _SETUP,
    "WATCHDOG": _SETUP,
    "SOLVER.MAX_TO_KEEP": "a PeriodicCheckpointer",
    "SOLVER.SAVE_FROZEN": "a DetectionCheckpointer",
    "SOLVER.ACCUMULATE_STEPS": "Detectron2's loader builders and its own run_step",
    "SOLVER.AMP.DTYPE": "an AMPTrainer with its own run_step, as with SOLVER.AMP.ENABLED True",
    "DATALOADER.PREFETCH_FACTOR": "Detectron2's loader builders, without --keep-loader",
    "RECOVERY": "a SimpleTrainer or an AMPTrainer",
    "MODEL.ACTIVATION_CHECKPOINTING": _DDP,
    "MODEL.BLOCKS": _DDP,
    "MODEL.COMPILE": _DDP,
    "PARALLEL.DDP": _DDP,
}


class Settings:
    """The keys that the command line has set, and which of them have taken effect.

    Attributes:
        cfg: Hookline's config with those values.
        given: the values by key, as they were typed.
    """

    def __init__(self) -> None:
        self.cfg: CfgNode = get_cfg()
        self.given: dict[str, Any] = {}
        self._applied: set[str] = set()

    def set(self, key: str, value: Any) -> None:
        self.cfg.merge_from_list([key, value])
        if not _entry_for(key):
            raise InputError(
                f"{key} cannot be set for a Detectron2 script. Of Hookline's keys, these can: "
                f"{', '.join(SUPPORTED)}. Detectron2's own keys go after the script's name."
            )
        self.given[key] = value

    def take(self, overrides: Iterable[Any], *configs: Mapping[str, Any]) -> list[Any]:
        """Set the `overrides` of Hookline's keys that no config has, and return the rest."""
        words, rest = iter(overrides), []
        for word in words:
            key, equals, value = str(word).partition("=")
            following = [] if equals else list(itertools.islice(words, 1))
            is_ours = _has(self.cfg, key) and not any(_has(each, key) for each in configs)
            if is_ours and (equals or following):
                self.set(key, value if equals else following[0])
            else:
                rest += [word, *following]
        return rest

    def apply(self, *entries: str) -> CfgNode:
        """Record that these entries of `SUPPORTED` take effect, and return the config."""
        self._applied.update(entries)
        return self.cfg

    def require_applied(self) -> None:
        """Raise for a key that the script has no part for. Call this once training has begun."""
        for key in self.given:
            if (entry := _entry_for(key)) not in self._applied:
                raise InputError(
                    f"{key} has no effect here: it needs {SUPPORTED[entry]}. Leave it out."
                )


def _entry_for(key: str) -> str:
    return next((entry for entry in SUPPORTED if f"{key}.".startswith(f"{entry}.")), "")


def _has(config: Any, key: str) -> bool:
    for name in key.split("."):
        if not (isinstance(config, Mapping) and name in config):
            return False
        config = config[name]
    return True
