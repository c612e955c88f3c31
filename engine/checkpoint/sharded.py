"""A checkpoint as a folder, into which every rank writes its own shards.

::

    model_0000099.pth/
        index.pth   all that is not sharded, the name of the subfolder, and its files' checksums
        shards-0/   a checkpoint of torch.distributed.checkpoint

A new folder is committed by one rename. A rename cannot replace a folder, so saving under the same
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
from engine.parallel.shard_gather import ShardedContent, put
from engine.utils import InputError, report_progress
from engine.utils.errors import RunError
from engine.utils.file_io import (
    PARTIAL_SUFFIX,
    is_remote,
    list_folder,
    remove,
    report_write_errors,
    sync_folder,
)
from engine.utils.machines import world_sizes

from .archive import DamagedError, verify_checksum, write_archive

INDEX = "index.pth"
_CHUNK = 8 * 2**20
T = TypeVar("T")


def create_partial_folder(path: str) -> str | None:
    """Create a hidden folder beside `path` for all ranks. Return None if they share no disk."""
    # A machine that is missing from the job may not see the disk of the only one that is left.
    world = comm.get_world_size()
    if is_remote(path) or (world < max(world_sizes()) and world == comm.get_local_size()):
        return None
    parent, name = os.path.split(path)
    partial = os.path.join(parent, f".{name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    if comm.is_main_process():
        with suppress(OSError):  # the fallback to a single file reports the error
            os.makedirs(partial)
    partial = comm.broadcast(partial)
    if all(comm.all_gather(os.path.isdir(partial))):
        return partial
    remove(partial)
    return None


def write_folder(
    content: ShardedContent,
    partial: str,
    path: str,
    group: dist.ProcessGroup,
    check: Callable[[], None],
) -> None:
    """Fill the folder `partial` and move it to `path`, unless `check` fails on any rank.

    All ranks call this, from the only thread that uses `group`.
    """
    from .shard_files import METADATA, write_shards

    rank, shards = comm.get_rank(), os.path.join(partial, "shards")

    def own_checksums() -> dict[str, int]:
        names = [name for name in os.listdir(shards) if name.startswith(f"__{rank}_")]
        return {n: _checksum(os.path.join(shards, n)) for n in names + [METADATA] * (rank == 0)}

    try:
        with report_write_errors(path):
            _on_all_ranks(check, group)
            write_shards(content.own, shards, group)
            checksums = _on_all_ranks(own_checksums, group)
            if rank == 0:
                _commit(content, {k: v for own in checksums for k, v in own.items()}, partial, path)
    finally:
        if rank == 0:
            remove(partial)


def _on_all_ranks(work: Callable[[], T], group: dist.ProcessGroup) -> list[T]:
    """Return every rank's result of `work`. An error on one is raised on all, so none hangs."""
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


def _commit(content: ShardedContent, checksums: dict[str, int], partial: str, path: str) -> None:
    earlier = list_folder(path)
    subfolder = next(n for i in itertools.count() if (n := f"shards-{i}") not in earlier)
    index = {
        "content": content.filled_with(lambda _: None),
        "sharded": list({info.path: None for infos in content.infos_by_rank for info in infos}),
        "subfolder": subfolder,
        "checksums": checksums,
    }
    folder = path if earlier else partial
    sync_folder(os.path.join(partial, "shards"))
    os.rename(os.path.join(partial, "shards"), os.path.join(folder, subfolder))
    write_archive(index, os.path.join(folder, INDEX))
    if earlier:
        for name in set(earlier) - {INDEX}:
            remove(os.path.join(path, name))
    else:
        _swap_in(partial, path)


def replace_with_file(content: dict[str, Any], path: str, after_write: Callable[[], None]) -> None:
    """Replace the sharded checkpoint at `path`, from another strategy, with a single file."""
    parent, name = os.path.split(path)
    staged = os.path.join(parent, f".{name}{PARTIAL_SUFFIX}")
    write_archive(content, staged, after_write)
    _swap_in(staged, path)


def _swap_in(staged: str, path: str) -> None:
    """Rename the old checkpoint first: a file and a folder cannot replace each other.

    The run can be resumed from the renamed one if it is killed in between.
    """
    parent, name = os.path.split(os.path.abspath(path))
    replaced = os.path.join(parent, f"replaced_{name}")
    if os.path.exists(path):
        remove(replaced)
        os.rename(path, replaced)
    os.rename(staged, path)
    sync_folder(parent)
    remove(replaced)


def is_sharded(path: str) -> bool:
    """Return whether `path` is the folder of a sharded checkpoint, even a damaged one."""
    names = list_folder(path) if os.path.isdir(path) else []
    return any(name == INDEX or name.startswith("shards-") for name in names)


def read_folder(path: str, verify: bool = True) -> dict[str, Any]:
    """Return the content, with a `StoredTensor` in place of each sharded tensor."""
    from .shard_files import key_of, open_shards

    index_path = os.path.join(path, INDEX)
    if verify and not verify_checksum(index_path, index_path):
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
