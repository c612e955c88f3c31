"""Notes that add a cause or a cure to an exception, and leave its type as it is."""

import errno
import resource
import shutil
from contextlib import suppress

_SHARED_MEMORY = "/dev/shm"
_OPEN_FILES_SYMPTOMS = ("Too many open files", "items of ancdata")
_SHARED_MEMORY_SYMPTOMS = ("shared memory", "</torch_", "Bus error")
EXHAUSTION_SYMPTOMS = (*_OPEN_FILES_SYMPTOMS, *_SHARED_MEMORY_SYMPTOMS)


def notes_of(error: BaseException) -> list[str]:
    return getattr(error, "__notes__", [])


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, which Python 3.10 lacks. A repeated note is left out."""
    if note not in notes_of(error):
        error.__notes__ = [*notes_of(error), note]


def note_exhausted_resource(error: BaseException) -> None:
    """Add the cure if `error` comes from the limit on open files or from a full `/dev/shm`."""
    if any(symptom in str(error) for symptom in _OPEN_FILES_SYMPTOMS):
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        add_note(
            error,
            f"This process may open only {limit} files, and each tensor from a loader worker "
            "takes one. Raise the limit with `ulimit -n 65536`, or lower DATALOADER.NUM_WORKERS.",
        )
        return
    with suppress(OSError):  # macOS has no such folder
        usage = shutil.disk_usage(_SHARED_MEMORY)
        # The semaphores of multiprocessing are there too, and their error names no path.
        is_full = getattr(error, "errno", None) == errno.ENOSPC and not usage.free
        if is_full or any(symptom in str(error) for symptom in _SHARED_MEMORY_SYMPTOMS):
            add_note(
                error,
                f"Loader workers pass batches through {_SHARED_MEMORY}, which holds only "
                f"{usage.total / 2**20:.0f} MiB. Enlarge it (in Docker, with --shm-size 8g), or "
                "lower DATALOADER.NUM_WORKERS or DATALOADER.PREFETCH_FACTOR.",
            )
