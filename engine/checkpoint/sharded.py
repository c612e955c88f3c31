"""A checkpoint as a folder, into which every rank writes its own shards.

::

    model_0000099.pth/
        index.pth   all that is not sharded, the name of the subfolder, and its files' checksums
        shards-0/   a checkpoint of torch.distributed.checkpoint

A new folder appears by one rename. Folders cannot be swapped like that, so saving under the same
name again adds a subfolder and then replaces the index.
"""

import itertools
import os
import secrets
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from engine import comm
from engine.utils import InputError, report_progress
from engine.utils.errors import RunError
from engine.utils.file_io import (
    PARTIAL_SUFFIX,
    is_remote,
    list_folder,
    remove,
    sync_folder,
    writing,
)

from .archive import DamagedError, verify_seal, write_archive
from .joining import SpreadContent, put

INDEX = "index.pth"
_CHUNK = 8 * 2**20
T = TypeVar("T")


def start_folder(path: str) -> str | None:
    """A hidden folder beside `path` that all ranks can see; None if they share no disk."""
    if is_remote(path):
        return None
    parent, name = os.path.split(path)
    partial = os.path.join(parent, f".{name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    if comm.is_main_process():
        with suppress(OSError):  # writing the whole file will then say what is wrong
            os.makedirs(partial)
    partial = comm.broadcast(partial)
    if all(comm.all_gather(os.path.isdir(partial))):
        return partial
    remove(partial)
    return None


def write_folder(
    content: SpreadContent,
    partial: str,
    path: str,
    group: dist.ProcessGroup,
    check: Callable[[], None],
) -> None:
    """Fill the folder from `start_folder` and move it to `path`, unless any rank's `check` fails.

    All ranks call this, in a thread that has `group` to itself.
    """
    from .shard_files import METADATA, write_shards

    rank, shards = comm.get_rank(), os.path.join(partial, "shards")

    def own_checksums() -> dict[str, int]:
        names = [name for name in os.listdir(shards) if name.startswith(f"__{rank}_")]
        return {n: _checksum(os.path.join(shards, n)) for n in names + [METADATA] * (rank == 0)}

    try:
        with writing(path):
            _on_all_ranks(check, group)
            write_shards(content.own, shards, group)
            checksums = _on_all_ranks(own_checksums, group)
            if rank == 0:
                _commit(content, {k: v for own in checksums for k, v in own.items()}, partial, path)
    finally:
        if rank == 0:
            remove(partial)


def _on_all_ranks(work: Callable[[], T], group: dist.ProcessGroup) -> list[T]:
    """Every rank's result of `work`. One rank's failure is raised on all, so that none waits."""
    outcome: Any
    try:
        outcome = work()
    except (OSError, RunError) as error:
        outcome = error
    outcomes = comm.all_gather(outcome, group)
    for each in outcomes:
        if isinstance(each, Exception):
            raise each
    return outcomes


def _commit(content: SpreadContent, checksums: dict[str, int], partial: str, path: str) -> None:
    earlier = list_folder(path)
    subfolder = next(n for i in itertools.count() if (n := f"shards-{i}") not in earlier)
    index = {
        "content": content.filled_with(lambda _: None),
        "sharded": list({piece.path: None for pieces in content.pieces for piece in pieces}),
        "subfolder": subfolder,
        "checksums": checksums,
    }
    home = path if earlier else partial
    sync_folder(os.path.join(partial, "shards"))
    os.rename(os.path.join(partial, "shards"), os.path.join(home, subfolder))
    write_archive(index, os.path.join(home, INDEX))
    if earlier:
        for name in set(earlier) - {INDEX}:
            remove(os.path.join(path, name))
    else:
        _swap_in(partial, path)


def replace_with_file(content: dict[str, Any], path: str) -> None:
    """Write a whole file in the place of a folder, from a launch under another strategy."""
    parent, name = os.path.split(path)
    staged = os.path.join(parent, f".{name}{PARTIAL_SUFFIX}")
    write_archive(content, staged)
    _swap_in(staged, path)


def _swap_in(staged: str, path: str) -> None:
    """A file and a folder cannot replace each other, so the old one stays resumable meanwhile."""
    parent, name = os.path.split(os.path.abspath(path))
    replaced = os.path.join(parent, f"replaced_{name}")
    if os.path.exists(path):
        remove(replaced)
        os.rename(path, replaced)
    os.rename(staged, path)
    sync_folder(parent)
    remove(replaced)


def is_sharded(path: str) -> bool:
    """Whether `path` is a checkpoint's folder, or what damage has left of one."""
    names = list_folder(path) if os.path.isdir(path) else []
    return any(name == INDEX or name.startswith("shards-") for name in names)


def read_folder(path: str, verify: bool = True) -> dict[str, Any]:
    """The content, in which each sharded tensor is a `Stored` that is read when it is needed."""
    from .shard_files import key_of, open_shards

    index_path = os.path.join(path, INDEX)
    if verify and not verify_seal(index_path, index_path):
        raise DamagedError(f"{path} is damaged: its {INDEX} is missing or cut short.")
    index = torch.load(index_path, weights_only=True, mmap=True)
    shards = os.path.join(path, os.path.basename(index["subfolder"]))
    try:
        for name, checksum in index["checksums"].items() if verify else ():
            if _checksum(os.path.join(shards, name)) != checksum:
                raise DamagedError(f"{path} is damaged: the checksum of its {name} is wrong.")
        stored = open_shards(shards)
    except OSError as error:
        raise InputError(f"{path} is damaged: {error.filename}: {error.strerror}.") from None
    for place in index["sharded"]:
        put(index["content"], place, stored[key_of(place)])
    return index["content"]


def _checksum(path: str) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while chunk := file.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
            report_progress()
    return checksum
