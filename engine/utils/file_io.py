"""`PathManager`, and the operations on a run's files that must hold on any storage."""

import codecs
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from iopath.common import file_io

from .errors import InputError, RunError
from .s3 import S3Handler

PARTIAL_SUFFIX = ".partial"


class _URLHandler(file_io.HTTPURLHandler):
    """Gives each URL a cache folder of its own; iopath's cache ignores the host."""

    def _get_local_path(self, path: str, force: bool = False, **kwargs: Any) -> str:
        folder = hashlib.sha256(path.encode()).hexdigest()[:16]
        kwargs.setdefault("cache_dir", os.path.join(file_io.get_cache_dir(), folder))
        return super()._get_local_path(path, force=force, **kwargs)


PathManager = file_io.PathManager()
PathManager.set_logging(False)
PathManager.register_handler(_URLHandler())
PathManager.register_handler(S3Handler())


def is_remote(path: str) -> bool:
    """Whether `path` is a URL, where files can be neither renamed, locked nor appended to."""
    return "://" in os.fspath(path)


def is_writable_url(path: str) -> bool:
    """Whether a handler that can write, ours or a user's, is registered for the URL."""
    handlers = PathManager._path_handlers.items()  # iopath has no public way to ask
    return any(path.startswith(p) and not isinstance(h, _URLHandler) for p, h in handlers)


@contextmanager
def writing(path: str) -> Iterator[None]:
    """Report a refusal of the storage within the block, such as a full disk, in one message."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot save {path}: {error.strerror or error}. Earlier checkpoints are unharmed. "
            "Make room or mend the storage, then go on with --resume."
        ) from error


def read_text(path: str) -> str:
    """A text file as editors save it: UTF-8 or -16, with any byte order mark and line ending."""
    try:
        with PathManager.open(os.fspath(path), "rb") as file:
            raw = file.read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8."
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def list_folder(path: str) -> list[str]:
    """The sorted names in a folder; none if it does not exist."""
    try:
        return sorted(PathManager.ls(path))
    except (FileNotFoundError, NotADirectoryError):
        return []


@contextmanager
def atomic_write(path: str) -> Iterator[IO[bytes]]:
    """Open a binary file that appears at `path` whole and synced to disk, or not at all."""
    path = os.fspath(path)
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
        os.replace(partial, path)  # iopath's mv will not replace a file
    finally:
        with suppress(FileNotFoundError):
            os.unlink(partial)
    sync_folder(folder)


def write_text(path: str, text: str) -> None:
    """Replace the file at `path` atomically."""
    with atomic_write(path) as file:
        file.write(text.encode())


def sync_folder(folder: str) -> None:
    """Make a rename in `folder` survive a power cut, on the file systems that can."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: str) -> None:
    """Delete a file, or a folder with all that it holds, if it is there."""
    if PathManager.isfile(path):
        PathManager.rm(path)
    elif is_remote(path):
        for name in list_folder(path):
            remove(os.path.join(path, name))
    else:
        shutil.rmtree(path, ignore_errors=True)
