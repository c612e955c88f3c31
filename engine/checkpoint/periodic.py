"""Saving every so often, and keeping the folder from filling up."""

import dataclasses
import os
from typing import Any

from fvcore.common.checkpoint import Checkpointer

from engine.utils import InputError
from engine.utils.file_io import remove

from .checkpointer import DetectionCheckpointer, SaveOptions


def save_with(checkpointer: Checkpointer, name: str, options: SaveOptions, **extras: Any) -> None:
    """Call `checkpointer.save`, following as much of `options` as that checkpointer can."""
    if isinstance(checkpointer, DetectionCheckpointer):
        if type(checkpointer).save is not DetectionCheckpointer.save:
            # The override may go on to use the file.
            options = dataclasses.replace(options, background=False)
        with checkpointer.saving(options):
            checkpointer.save(name, **extras)
        return
    writes = checkpointer.save_dir and checkpointer.save_to_disk
    latest = checkpointer.get_checkpoint_file() if writes and not options.latest else ""
    checkpointer.save(name, **extras)
    if latest:
        checkpointer.tag_last_checkpoint(os.path.basename(latest))
    if writes and options.afterwards:
        options.afterwards()


class PeriodicCheckpointer:
    """Saves `{file_prefix}_{iteration}` every `period` iterations, and `_final` at the last.

    Make it one of the checkpointer's checkpointables, and `max_to_keep` holds across resumes.

    Args:
        period: 0 saves only at the end.
        max_to_keep: how many periodic files to keep; by default all.
    """

    def __init__(
        self,
        checkpointer: Checkpointer,
        period: int,
        max_iter: int | None = None,
        max_to_keep: int | None = None,
        file_prefix: str = "model",
    ) -> None:
        if max_to_keep is not None and max_to_keep < 1:
            raise InputError(f"max_to_keep is {max_to_keep}. Use 1 or more, or None to keep all.")
        self.checkpointer = checkpointer
        self.period = period
        self.max_iter = max_iter
        self.max_to_keep = max_to_keep
        self.file_prefix = file_prefix
        self._kept: list[str] = []
        self._superseded: list[str] = []  # to go, once a newer file is on disk

    def step(self, iteration: int, **kwargs: Any) -> None:
        """Save if `iteration`, which has just finished, calls for it. `kwargs` are saved too."""
        if self.period and (iteration + 1) % self.period == 0:
            self.save_numbered(iteration, SaveOptions(), **kwargs)
        if self.max_iter is not None and iteration + 1 >= self.max_iter:
            self.save_final(iteration, SaveOptions(), **kwargs)

    def save(self, name: str, **kwargs: Any) -> None:
        """Save under any name, outside the schedule."""
        self.checkpointer.save(name, **kwargs)

    def save_numbered(
        self, iteration: int, options: SaveOptions, *, keep: bool = True, **extras: Any
    ) -> None:
        """Save under the iteration's number. Without `keep`, the next save removes the file."""
        name = f"{self.file_prefix}_{iteration:07d}"
        self._kept = [each for each in self._kept if each != name] + [name] * keep
        surplus = max(len(self._kept) - (self.max_to_keep or len(self._kept)), 0)
        self._superseded += self._kept[:surplus] + [name] * (not keep)
        del self._kept[:surplus]
        self._save_and_prune(name, options, iteration=iteration, **extras)
        self._superseded = [name] * (not keep)

    def save_final(self, iteration: int, options: SaveOptions, **extras: Any) -> None:
        """Save the run's last checkpoint, which is always kept."""
        self._save_and_prune(f"{self.file_prefix}_final", options, iteration=iteration, **extras)
        self._superseded = []

    def _save_and_prune(self, name: str, options: SaveOptions, **extras: Any) -> None:
        # The file lists these too, so that a resume removes what a kill at this point leaves.
        doomed = [each for each in self._superseded if each != name and each not in self._kept]

        def prune() -> None:
            for each in doomed:
                remove(os.path.join(self.checkpointer.save_dir, f"{os.path.basename(each)}.pth"))

        save_with(self.checkpointer, name, dataclasses.replace(options, afterwards=prune), **extras)

    def state_dict(self) -> dict[str, Any]:
        return {"kept": list(self._kept), "superseded": list(self._superseded)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept, self._superseded = list(state["kept"]), list(state["superseded"])
