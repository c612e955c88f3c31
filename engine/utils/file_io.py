"""`PathManager`, and file operations that work on both local and remote storage."""

import io
import os
import shutil
import tempfile
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from iopath.common import file_io

from .current_run import announce_write
from .downloads import URLHandler
from .errors import InputError, OutageError, RunError
from .registrations import share_with_ranks
from .s3 import S3Handler

PARTIAL_SUFFIX = ".partial"

# Global because it is public: users register their own handlers on it.
PathManager = file_io.PathManager()
PathManager.set_logging(False)
# iopath 0.1.9's telemetry logs a traceback, and `get_cache_dir` goes through this manager.
file_io.g_pathmgr.set_logging(False)
PathManager.register_handler(URLHandler())
PathManager.register_handler(S3Handler())
share_with_ranks("path handler", PathManager, lambda: PathManager._path_handlers)


def is_remote(path: str) -> bool:
    """Return whether `path` is a URL. Remote files cannot be renamed, locked or appended to."""
    return "://" in os.fspath(path)


def is_writable_url(path: str) -> bool:
    """Return whether a handler that can write is registered for the URL."""
    handlers = PathManager._path_handlers.items()  # iopath has no public accessor
    return any(path.startswith(p) and not isinstance(h, URLHandler) for p, h in handlers)


@contextmanager
def report_write_errors(path: str) -> Iterator[None]:
    """Turn an `OSError` in the block, such as a full disk, into a `RunError` that names `path`."""
    try:
        yield
    except OSError as error:
        cause = str(error.strerror or error).rstrip(".")
        raise RunError(
            f"Cannot save {path}: {cause}. Earlier checkpoints are intact. "
            "Free some disk space or fix the storage, then run again with --resume."
        ) from error


def read_text(path: str, *, errors: str = "strict", max_bytes: int | None = None) -> str:
    """Read a local or remote text file, with universal newlines.

    Args:
        path: a UTF-8 file, or a UTF-16 file that starts with a byte order mark.
        errors: how to handle bytes that cannot be decoded, as in `open`.
        max_bytes: refuse a larger file, without reading the rest of it.

    Raises:
        InputError: the file cannot be read or decoded.
        OutageError: its remote storage does not answer.
    """
    try:
        with PathManager.open(os.fspath(path), "rb") as file:
            raw = file.read() if max_bytes is None else file.read(max_bytes + 1)
        if max_bytes is not None and len(raw) > max_bytes:
            raise InputError(
                f"{path} is larger than {max_bytes:,} bytes, which is the limit for this kind of "
                "file. Check that it is the right file."
            )
        # Version 0.1 accepted UTF-16, which Windows PowerShell writes, so such files must load.
        encoding = "utf-16" if raw[:2] in (BOM_UTF16_LE, BOM_UTF16_BE) else "utf-8-sig"
        return io.TextIOWrapper(io.BytesIO(raw), encoding, errors).read()
    except (InputError, OutageError):
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8."
        ) from None


def list_folder(path: str) -> list[str]:
    """Return the sorted names in a folder, or an empty list if it does not exist."""
    try:
        return sorted(PathManager.ls(path))
    except (FileNotFoundError, NotADirectoryError):
        return []


@contextmanager
def atomic_write(path: str) -> Iterator[IO[bytes]]:
    """Open a binary file that replaces `path` atomically when the block ends.

    A local file is synced to disk first. If the block raises, `path` is left unchanged.
    """
    path = os.fspath(path)
    announce_write(path)
    with replacing(path) as file:
        yield file


@contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """Like `atomic_write`, but it never starts a run, so any thread may call it."""
    if is_remote(path):
        with tempfile.NamedTemporaryFile(suffix=PARTIAL_SUFFIX) as staged:
            yield staged
            staged.flush()
            if PathManager.copy_from_local(staged.name, path, overwrite=True) is False:
                raise OSError(f"the upload to {path} was refused")
        return

    folder, name = os.path.split(os.path.abspath(path))
    partial = os.path.join(folder, f".{name}.{os.getpid()}{PARTIAL_SUFFIX}")
    PathManager.mkdirs(folder)
    try:
        with PathManager.open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)  # iopath's mv does not replace a file
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
    sync_folder(folder)


def write_text(path: str, text: str) -> None:
    """Replace the file at `path` atomically."""
    with atomic_write(path) as file:
        file.write(text.encode())


def sync_folder(folder: str) -> None:
    """Make a rename in `folder` durable, on file systems that support it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: str) -> None:
    """Delete a file, or a folder and its contents, if it exists."""
    if PathManager.isfile(path):
        PathManager.rm(path)
    elif is_remote(path):
        for name in list_folder(path):
            remove(os.path.join(path, name))
    else:
        shutil.rmtree(path, ignore_errors=True)
