"""Choosing the checkpoint to load, verifying it, and reading it on every rank."""

import logging
import os
import re
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from engine import comm
from engine.utils import InputError, PathManager, did_you_mean, read_text
from engine.utils.errors import OutageError
from engine.utils.file_io import is_remote, list_folder

from .archive import FORMAT_VERSION, read_checksum, verify_checksum
from .serialization import from_plain
from .sharded import INDEX, is_sharded, read_folder
from .weight_files import read_weights, separate_weights

logger = logging.getLogger(__name__)

POINTER = "last_checkpoint"
RESUMABLE = re.compile(r"[^.].*_(\d{7,}|final)\.pth")
_OPTIONS = ("matching_heuristics", "trusted")
_CHUNK = 64 * 2**20


class NewerFormatError(InputError):
    """A later Hookline wrote the checkpoint."""


@dataclass(frozen=True)
class Source:
    """A file of weights, as in `MODEL.WEIGHTS`: `path?matching_heuristics=True&trusted=True`."""

    path: str
    matching_heuristics: bool = False
    trusted: bool = False
    exact: bool = False  # refuse weights that the model lacks, as a resume must

    @classmethod
    def parse(cls, text: str | os.PathLike[str]) -> "Source":
        text = os.path.expanduser(text)
        path, _, query = text.partition("?")
        if not query or os.path.exists(text):
            return cls(text)
        options, others = {}, []
        for part in query.split("&"):
            name, _, value = part.partition("=")
            if name in _OPTIONS:
                options[name] = value.lower() in ("true", "1")
            elif is_remote(path):
                others.append(part)  # it is for the server, such as a signature
            else:
                raise InputError(f"{text}: unknown option {name}.{did_you_mean(name, _OPTIONS)}")
        return cls(path + ("?" + "&".join(others) if others else ""), **options)

    def local_path(self, path_manager: Any = PathManager) -> str:
        """Return the file's path on this machine, after downloading it if necessary."""
        try:
            return path_manager.get_local_path(self.path)
        except (InputError, OutageError):
            raise
        except OSError as error:
            raise InputError(f"Cannot fetch {self.path}: {error}.") from error

    def read(self, local_path: str, verify: bool = True) -> dict[str, Any]:
        """Return the content, with the weights under "model"."""
        content = (read_folder if is_sharded(local_path) else self._read_file)(local_path, verify)
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{self.path} has format {version}, and this Hookline reads up to "
                f"{FORMAT_VERSION}. Upgrade Hookline."
            )
        return content

    def read_with(
        self, load: Callable[[str], Any], local_path: str, verify: bool
    ) -> dict[str, Any]:
        """Like `read`, with a function of the user's that loads the file."""
        if verify:
            verify_checksum(local_path, self.path)
        return separate_weights(load(local_path), self.path)

    def _read_file(self, local_path: str, verify: bool) -> dict[str, Any]:
        check_members = verify and not verify_checksum(local_path, self.path)
        try:
            return read_weights(
                local_path, trusted=self.trusted, shown_as=self.path, verify=check_members
            )
        except InputError:
            if self.path.startswith(("http://", "https://")) and os.path.isfile(local_path):
                os.unlink(local_path)  # or a bad download would be served from the cache for ever
            raise


_Found = tuple[Source, str, dict[str, Any]]  # with its local path and its content
_Reader = Callable[..., dict[str, Any]]  # like `Source.read`


def read_metadata(path: str) -> dict[str, Any]:
    """Return the `checkpoint_metadata` of a checkpoint's model, or an empty dict if it had none."""
    source = Source.parse(path)
    return from_plain(source.read(source.local_path()).get("metadata", {}), source.trusted)


def has_checkpoint(folder: str) -> bool:
    """Return whether a run has saved in `folder`, even if that checkpoint is now damaged."""
    return any(name == POINTER or RESUMABLE.fullmatch(name) for name in list_folder(folder))


def read_pointer(folder: str) -> str:
    """Return the file name in `last_checkpoint`, or an empty string if there is none."""
    path = os.path.join(folder, POINTER)
    if not PathManager.isfile(path):
        return ""
    # A power failure can leave the file filled with zero bytes, which no path may contain.
    return read_text(path, errors="replace").replace("\0", "").strip()


def find_checkpoint(
    folder: str,
    path: str,
    path_manager: Any = PathManager,
    needed: str = "model",
    read: _Reader = Source.read,
) -> tuple[Source, dict[str, Any]] | None:
    """Read the newest good checkpoint in `folder` or, if it has none, the file at `path`.

    All ranks must call this. A checkpoint without the entry `needed` is not good.

    Raises:
        InputError: rank 0 has no checkpoint in `folder`, but another rank has one on its own disk.
    """
    chosen = None
    if comm.is_main_process() and folder and has_checkpoint(folder):
        chosen = _newest_good(folder, path_manager, needed, read)
    if comm.broadcast(bool(folder) and not is_remote(folder)):
        _compare_disks(folder, chosen, needed)
    if comm.is_main_process() and path and not chosen:
        source = Source.parse(path)
        local_path = source.local_path(path_manager)
        chosen = source, local_path, read(source, local_path)
    return _read_on_all_ranks(chosen, read)


def refuse_checkpoint_elsewhere(folder: str, is_here: bool) -> None:
    """Raise `InputError` if any rank says that the run to resume `is_here`, in its `folder`.

    All ranks must call this, when rank 0 does not have the run.
    """
    places = comm.all_gather(_place(folder) if is_here else "")
    if any(places):
        own = comm.broadcast(_place(folder))
        raise InputError(
            f"The run's checkpoint is in {next(filter(None, places))}, but is read from {own}, "
            "which does not have it. Copy that folder's files there, or make that machine the "
            "first, and run with --resume. To start a new run, move that folder away."
        )


def _compare_disks(folder: str, chosen: _Found | None, needed: str) -> None:
    """Look for the checkpoints of a launch in which another machine had rank 0."""
    if not comm.broadcast(chosen is not None):
        return refuse_checkpoint_elsewhere(folder, bool(folder) and has_checkpoint(folder))
    pointed = read_pointer(folder) if folder else ""
    latest = pointed and (pointed, _identity(os.path.join(folder, pointed)))
    own = -1, ""
    if latest != comm.broadcast(latest) and latest:  # this is not rank 0's disk
        with suppress(InputError):
            source, _, content = _newest_good(folder, PathManager, needed, Source.read)
            own = content.get("iteration", -1), _place(source.path)
    iteration, place = max(comm.all_gather(own))
    if chosen and place and iteration > chosen[2].get("iteration", -1):
        logger.warning(
            f"Using {chosen[0].path}, but there is a later checkpoint, of iteration {iteration}: "
            f"{place}. To use that one, stop the job, copy the files of its folder to "
            f"{_place(folder)}, and run with --resume."
        )


def _place(path: str) -> str:
    return f"{path} on {socket.gethostname()} (rank {comm.get_rank()})"


def _newest_good(folder: str, path_manager: Any, needed: str, read: _Reader) -> _Found:
    """Read the checkpoint that `last_checkpoint` names or, failing that, the latest good one."""
    pointed = read_pointer(folder)
    faults = [] if pointed else [f"{os.path.join(folder, POINTER)} is empty or missing."]

    def good_ones(names: list[str]) -> Iterator[_Found]:
        for name in names:
            source = Source(os.path.join(folder, name))
            if not path_manager.exists(source.path):
                faults.append(f"{source.path} is missing.")
                continue
            path = source.local_path(path_manager)  # a failed download says nothing about the file
            try:
                content = read(source, path)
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


def _read_on_all_ranks(
    chosen: _Found | None, read: _Reader
) -> tuple[Source, dict[str, Any]] | None:
    """Read rank 0's chosen file on every rank. It is sent to the ranks that cannot see it."""
    offer = comm.broadcast(chosen and (chosen[0], chosen[1], _identity(chosen[1])))
    if offer is None:
        return None
    source, path, identity = offer
    lacking = comm.all_gather(_identity(path) != identity)
    if any(lacking) and any(comm.all_gather(is_sharded(path))):
        raise InputError(
            f"{source.path} is a sharded checkpoint, and rank {lacking.index(True)} cannot see it. "
            "Copy the folder to the same path on every machine, or use a whole file."
        )
    if chosen:
        if ranks := [rank for rank, lacks in enumerate(lacking) if lacks]:
            _send(path, ranks)
        content = chosen[2]
    elif lacking[comm.get_rank()]:
        with tempfile.NamedTemporaryFile(suffix=os.path.splitext(path)[1]) as copy:
            _receive(copy, size=identity[0])
            content = read(source, copy.name)
    else:
        content = read(source, path, verify=False)
    comm.synchronize()  # rank 0 may now move the file
    return source, content


def _identity(path: str) -> Any:
    path = os.path.join(path, INDEX) if is_sharded(path) else path
    if not os.path.isfile(path):
        return None
    return os.path.getsize(path), read_checksum(path) or os.path.getmtime(path)


def _send(path: str, ranks: list[int]) -> None:
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            data = torch.frombuffer(bytearray(chunk), dtype=torch.uint8)
            for rank in ranks:
                dist.send(data, rank, comm.control_group())


def _receive(file: Any, size: int) -> None:
    for start in range(0, size, _CHUNK):
        data = torch.empty(min(_CHUNK, size - start), dtype=torch.uint8)
        dist.recv(data, 0, comm.control_group())
        file.write(data.numpy())
    file.flush()
