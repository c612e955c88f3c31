"""From a path or URL, with its options, to a checkpoint's verified content on every rank."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from engine import comm
from engine.utils import InputError, PathManager, did_you_mean
from engine.utils.file_io import is_remote

from .archive import FORMAT_VERSION, read_seal, verify_seal
from .plain import from_plain
from .sharded import INDEX, is_sharded, read_folder
from .weight_files import read_weights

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
                others.append(part)  # it is the server's, such as a signature
            else:
                raise InputError(f"{text}: unknown option {name}.{did_you_mean(name, _OPTIONS)}")
        return cls(path + ("?" + "&".join(others) if others else ""), **options)

    def local_path(self, path_manager: Any = PathManager) -> str:
        """Where the file is on this machine, once it has been downloaded if need be."""
        try:
            return path_manager.get_local_path(self.path)
        except OSError as error:
            raise InputError(f"Cannot fetch {self.path}: {error}.") from error

    def read(self, local_path: str, verify: bool = True) -> dict[str, Any]:
        """The content, with the weights under "model"."""
        content = (read_folder if is_sharded(local_path) else self._read_file)(local_path, verify)
        version = content.get("format_version")
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise NewerFormatError(
                f"{self.path} has format {version}, and this Hookline reads up to "
                f"{FORMAT_VERSION}. Upgrade Hookline."
            )
        return content

    def _read_file(self, local_path: str, verify: bool) -> dict[str, Any]:
        check_members = verify and not verify_seal(local_path, self.path)
        try:
            return read_weights(
                local_path, trusted=self.trusted, shown_as=self.path, verify=check_members
            )
        except InputError:
            if self.path.startswith(("http://", "https://")) and os.path.isfile(local_path):
                os.unlink(local_path)  # or a bad download would be served from the cache for ever
            raise


def read_metadata(path: str) -> dict[str, Any]:
    """The `checkpoint_metadata` of the model that a checkpoint holds; empty if it had none."""
    source = Source.parse(path)
    return from_plain(source.read(source.local_path()).get("metadata", {}), source.trusted)


def read_on_all_ranks(
    choose: Callable[[], tuple[Source, str, dict[str, Any]] | None],
) -> tuple[Source, dict[str, Any]] | None:
    """Give every rank the file that `choose` picks and reads on rank 0, which may pick none.

    Ranks that cannot see that very file, such as those on another disk, get it from rank 0.
    """
    chosen = choose() if comm.is_main_process() else None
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
        with tempfile.NamedTemporaryFile() as copy:
            _receive(copy, size=identity[0])
            content = source.read(copy.name)
    else:
        content = source.read(path, verify=False)
    comm.synchronize()  # rank 0 may now move the file
    return source, content


def _identity(path: str) -> Any:
    path = os.path.join(path, INDEX) if is_sharded(path) else path
    if not os.path.isfile(path):
        return None
    return os.path.getsize(path), read_seal(path) or os.path.getmtime(path)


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
