"""Saving periodically, and removing old checkpoints."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from fvcore.common.checkpoint import Checkpointer

from engine.utils import InputError
from engine.utils.file_io import remove

from .checkpointer import SaveOptions, save_with


class PeriodicCheckpointer:
    """Saves `{file_prefix}_{iteration}` every `period` iterations, and `_final` at the last.

    Call `step` from a loop of your own, and add this object to the checkpointer's checkpointables
    to make `max_to_keep` count across resumes. A trainer uses the subclass in `engine.hooks`.

    Args:
        period: 0 saves only at the end.
        max_to_keep: how many numbered files to keep, those saved on a signal included.

    Attributes:
        protected: the iterations whose files are kept even beyond `max_to_keep`.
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
        self.protected: Sequence[int] = ()
        self._kept: list[str] = []
        self._superseded: list[str] = []  # to remove once a newer file is on disk

    def step(self, iteration: int, **kwargs: Any) -> None:
        """Save if a checkpoint is due after `iteration`. `kwargs` are saved too."""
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
        # The lists are updated first, because the checkpoint stores them. A run that resumes from
        # it then removes any file that a kill has left behind.
        name = self._name_of(iteration)
        self._kept = [each for each in self._kept if each != name]
        (self._kept if keep else self._superseded).append(name)
        protected = set(map(self._name_of, self.protected))
        for old in self._kept[: -self.max_to_keep] if self.max_to_keep else ():
            if old not in protected:
                self._kept.remove(old)
                self._superseded.append(old)
        options = dataclasses.replace(options, as_folder=True, periodic=True)
        self._save_and_prune(name, options, iteration=iteration, **extras)

    def _name_of(self, iteration: int) -> str:
        return f"{self.file_prefix}_{f'{iteration:07d}' if iteration >= 0 else 'initial'}"

    def kept_iterations(self) -> list[int]:
        """Return the iterations of the numbered files that are kept."""
        numbers = (name.rpartition("_")[2] for name in self._kept)
        return sorted(int(number) if number.isdigit() else -1 for number in numbers)

    def save_final(self, iteration: int, options: SaveOptions, **extras: Any) -> None:
        """Save the run's last checkpoint, which is always kept."""
        self._save_and_prune(f"{self.file_prefix}_final", options, iteration=iteration, **extras)

    def _save_and_prune(self, name: str, options: SaveOptions, **extras: Any) -> None:
        # A script may have saved a file of its own under an iteration's number.
        outdated = set(self._superseded) - {name, *self._kept}
        outdated -= getattr(self.checkpointer, "saved_by_name", set())

        def prune() -> None:
            for each in outdated:
                remove(os.path.join(self.checkpointer.save_dir, f"{os.path.basename(each)}.pth"))

        options = dataclasses.replace(options, on_written=prune)
        self._save(name, options, **extras)
        # Only a file that was saved without `keep` is still to be removed.
        self._superseded = [name] if name in self._superseded and name not in self._kept else []

    def _save(self, name: str, options: SaveOptions, **extras: Any) -> None:
        save_with(self.checkpointer, name, options, **extras)

    def state_dict(self) -> dict[str, Any]:
        return {"kept": list(self._kept), "superseded": list(self._superseded)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._kept, self._superseded = list(state["kept"]), list(state["superseded"])
