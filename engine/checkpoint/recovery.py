"""Finding the newest good checkpoint of a run."""

import logging
import os
import re
from collections.abc import Iterator
from typing import Any

from engine.utils import InputError, PathManager
from engine.utils.file_io import list_folder

from .sources import NewerFormatError, Source, read_on_all_ranks

logger = logging.getLogger(__name__)

POINTER = "last_checkpoint"
RESUMABLE = re.compile(r"[^.].*_(\d{7,}|final)\.pth")


def has_checkpoint(folder: str) -> bool:
    """Whether a run has ever saved in `folder`, however that save has fared since."""
    return any(name == POINTER or RESUMABLE.fullmatch(name) for name in list_folder(folder))


def read_pointer(folder: str, path_manager: Any) -> str:
    """The file name in `last_checkpoint`; empty if there is none."""
    path = os.path.join(folder, POINTER)
    if not path_manager.isfile(path):
        return ""
    with path_manager.open(path, "rb") as file:
        return file.read().decode("utf-8-sig", errors="replace").replace("\0", "").strip()


def find_checkpoint(
    folder: str, path: str, path_manager: Any = PathManager, needed: str = "model"
) -> tuple[Source, dict[str, Any]] | None:
    """The newest good checkpoint in `folder` or, without one, the file at `path`, on every rank.

    A checkpoint without the entry `needed` is not good.
    """

    def choose() -> tuple[Source, str, dict[str, Any]] | None:
        if folder and has_checkpoint(folder):
            return _newest_good(folder, path_manager, needed)
        if not path:
            return None
        source = Source.parse(path)
        local_path = source.local_path(path_manager)
        return source, local_path, source.read(local_path)

    return read_on_all_ranks(choose)


def _newest_good(folder: str, path_manager: Any, needed: str) -> tuple[Source, str, dict[str, Any]]:
    """The checkpoint that `last_checkpoint` names or, failing that, the latest that verifies.

    Returns its source, its local path and its content.
    """
    pointed = read_pointer(folder, path_manager)
    faults = [] if pointed else [f"{os.path.join(folder, POINTER)} is empty or missing."]

    def good_ones(names: list[str]) -> Iterator[tuple[Source, str, dict[str, Any]]]:
        for name in names:
            source = Source(os.path.join(folder, name))
            try:
                path = source.local_path(path_manager)
                content = source.read(path)
                if needed not in content:
                    raise InputError(f"{source.path} holds no {needed}'s state.")
                yield source, path, content
            except NewerFormatError:
                raise
            except InputError as error:
                faults.append(str(error))

    if found := next(good_ones([pointed] if pointed else []), None):
        return found
    matches = [RESUMABLE.fullmatch(name) for name in list_folder(folder) if name != pointed]
    numbered = sorted(((int(m[1]), m[0]) for m in matches if m and m[1] != "final"), reverse=True)
    # A run that was made longer has periodic checkpoints beyond its old final one.
    candidates = [*good_ones([m[0] for m in matches if m and m[1] == "final"])]
    candidates += filter(None, [next(good_ones([name for _, name in numbered]), None)])
    if not candidates:
        raise InputError(
            "\n".join([f"No checkpoint in {folder} is good, so the run cannot resume.", *faults])
            + "\nRestore one from a backup, or leave out --resume to start a new run."
        )
    found = max(candidates, key=lambda candidate: candidate[2].get("iteration", -1))
    logger.warning("%s Falling back to %s.", " ".join(faults), found[0].path)
    return found
