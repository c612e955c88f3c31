"""Records the files that a job's first launch reads, so that its restarts read the same text.

The record is in the cache folder and not in the run folder, which only the config names.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from iopath.common.file_io import get_cache_dir

from .errors import InputError
from .restarts import is_restart, job_id, restart_counts

logger = logging.getLogger(__name__)

FoundFile = tuple[str, str]
"""The path at which a file was found, and its text."""

_KEEP_SECONDS = 90 * 24 * 3600
# A batch script may choose these anew when it is requeued.
_VARYING_ARGUMENT = re.compile(r"--resume|(--dist-url=)?(tcp|file)://.*")

# The entries that this process has written. A script that reads its config a second time, perhaps
# after an edit, must not replace what it started with.
_written: set[tuple[str, str]] = set()


def read_as_at_first_launch(key: object, read: Callable[[], FoundFile]) -> FoundFile:
    """Return `read()` or, in a restart, what it returned for `key` in the job's first launch."""
    if not job_id():
        return read()
    record, name = _record_name(job_id()), _digest(key)
    if is_restart() and (recorded := _load(record, name)):
        _warn_if_changed(record, recorded, read)
        return recorded
    found = read()
    if (record, name) not in _written:
        _written.add((record, name))
        try:
            _save(record, name, found)
        except OSError as error:
            logger.warning(
                "Cannot keep a copy of %s for restarts: %s. Do not edit it while the job runs, or "
                "set FVCORE_CACHE to a folder that can be written to.",
                *(found[0], error),
            )
    return found


def remove_launch_record(job: str) -> None:
    """Remove this command's record. Call it when no restart of `job` can follow."""
    _written.clear()
    if job:
        with suppress(OSError):
            shutil.rmtree(_folder(_record_name(job)))


@contextmanager
def removing_launch_record() -> Iterator[None]:
    """Remove the record if the block succeeds. After a failure, SLURM or torchrun may restart."""
    yield
    # One of torchrun's ranks may finish while rank 0, which has the most to do, is yet to fail.
    if os.environ.get("RANK", "0") == "0":
        remove_launch_record(job_id())


def _digest(key: object) -> str:
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def _record_name(job: str) -> str:
    """One job may run several commands, and each has its own record."""
    return _digest([job, *(word for word in sys.argv if not _VARYING_ARGUMENT.fullmatch(word))])


def _folder(record: str) -> Path:
    root = Path(get_cache_dir(), f"hookline-launches-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    # The cache may be in /tmp, and a config can name code to run.
    if root.lstat().st_uid != os.getuid():
        raise PermissionError(f"{root} belongs to another user")
    return root / record


def _load(record: str, name: str) -> FoundFile | None:
    try:
        path, text = json.loads((_folder(record) / name).read_bytes())
    except (OSError, ValueError):
        return None
    with suppress(OSError):
        os.utime(_folder(record))  # a record that is in use is not old
    return path, text


def _save(record: str, name: str, found: FoundFile) -> None:
    folder = _folder(record)
    _remove_old_records(folder.parent)
    folder.mkdir(mode=0o700, exist_ok=True)
    # Unlike `atomic_write`, this makes a private file, whose name is unique across machines.
    with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
        json.dump(found, file)
    os.replace(file.name, folder / name)


def _remove_old_records(root: Path) -> None:
    for folder in root.iterdir():
        with suppress(OSError):
            if folder.stat().st_mtime < time.time() - _KEEP_SECONDS:
                shutil.rmtree(folder)


def _warn_if_changed(record: str, recorded: FoundFile, read: Callable[[], FoundFile]) -> None:
    with suppress(InputError):
        if read() == recorded:
            return
    with suppress(OSError):
        # Of the launcher and the ranks, only the process that creates this file warns.
        (_folder(record) / _digest([recorded[0], restart_counts()])).touch(0o600, exist_ok=False)
        logger.warning(
            "%s has changed since the job's first launch. This restart uses it as it was then. To "
            "apply the change, start a new job with --resume.",
            recorded[0],
        )
