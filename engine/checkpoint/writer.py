"""Writing a checkpoint's content to disk, in a thread, as one file or as a folder of shards."""

import functools
import math
import threading
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

import torch
from torch import nn

from engine import comm
from engine.parallel.shard_gather import ShardedContent
from engine.parallel.wrappers import plain_name
from engine.utils.errors import NonFiniteError
from engine.utils.tensors import map_tensors, tensors_in

from . import sharded
from .archive import write_archive
from .staging import StagedContent


class CheckpointWriter:
    """Writes one checkpoint of `model` at a time.

    Each `write_*` method returns once the content is in host memory. With `copy`, training may
    continue at once. Without it, call `wait` first. The thread ends by calling `on_written`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._snapshots = Snapshots()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._group: Any = None

    def write_whole(
        self, content: dict[str, Any], path: str, *, copy: bool, on_written: Callable[[], None]
    ) -> None:
        """Write content that this rank has in full."""
        self._start(self._write_file, self._to_host(content, copy), path, on_written)

    def write_shards(
        self,
        content: dict[str, Any],
        path: str,
        *,
        as_folder: bool,
        copy: bool,
        on_written: Callable[[], None],
    ) -> None:
        """Write content of which each rank has shards. All ranks must call this.

        With `as_folder`, and a disk that they share, each rank writes its own shards. Otherwise
        rank 0 joins them into one file.
        """
        shards = ShardedContent(content)
        self.wait()
        partial = sharded.create_partial_folder(path) if as_folder else None
        shards.rest = shards.rest if comm.is_main_process() else {"model": {}}
        if partial is None and comm.is_main_process():
            shards.rest = self._to_host(shards.rest, copy)
            self._start(self._write_staged, StagedContent(shards, path), path, on_written)
        elif partial is None:
            shards.send()
        else:
            shards.rest, shards.own = self._to_host((shards.rest, shards.own), copy)
            # The thread needs its own group, or its collectives would mix with those of training.
            self._group = self._group or comm.new_group(backend="gloo")
            self._start(self._write_folder, shards, partial, path, on_written)

    def wait(self, block: bool = True) -> None:
        """Wait for the current write and raise its error. Without `block`, only raise."""
        if self._thread and block:
            self._thread.join()
            self._thread = None
        if self._error:
            error, self._error = self._error, None
            raise error

    def _to_host(self, state: Any, copy: bool) -> Any:
        """A file with GPU tensors would not open on a machine without GPUs."""
        self.wait()
        if copy:
            return self._snapshots.take(state)
        return state if all(t.is_cpu for t in tensors_in(state)) else Snapshots().take(state)

    def _start(self, write: Callable[..., None], *args: Any) -> None:
        def run() -> None:
            try:
                write(*args)
            except BaseException as error:
                self._error = error

        self._thread = threading.Thread(target=run, name="checkpoint")
        self._thread.start()

    def _write_file(
        self, content: dict[str, Any], path: str, on_written: Callable[[], None]
    ) -> None:
        _require_finite(self._model, content["model"].items(), path)
        _write_single_file(content, path)
        on_written()

    def _write_staged(
        self, staged: StagedContent, path: str, on_written: Callable[[], None]
    ) -> None:
        with closing(staged):
            content = staged.open()
            _require_finite(self._model, staged.one_by_one(content["model"]), path)
            _write_single_file(content, path, staged.release)
            del content  # a mapped file keeps its disk space
        on_written()

    def _write_folder(
        self, shards: ShardedContent, partial: str, path: str, on_written: Callable[[], None]
    ) -> None:
        own = {piece.path[1]: v for piece, v in shards.own.items() if piece.path[0] == "model"}
        weights = (shards.rest["model"] | own).items()
        check = functools.partial(_require_finite, self._model, weights, path)
        sharded.write_folder(shards, partial, path, self._group, check)
        if comm.is_main_process():
            on_written()


class Snapshots:
    """Copies states to the CPU. Reusing the last copy's memory makes that many times faster."""

    def __init__(self) -> None:
        self._spare: dict[Any, list[torch.Tensor]] = {}

    def take(self, state: Any) -> Any:
        """Return a copy of `state`, which is valid until the next call."""
        spare, self._spare = self._spare, {}
        copies: dict[Any, torch.Tensor] = {}

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.detach()
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.to("cpu", copy=True)
            layout = (tensor.shape, tensor.stride(), tensor.dtype)
            # Tied weights stay tied. The ids are unique, since `state` keeps the storages alive.
            identity = (id(tensor.untyped_storage()), tensor.storage_offset(), layout)
            if identity not in copies:
                free = spare.get(layout)
                buffer = free.pop() if free else torch.empty_like(tensor, device="cpu")
                copies[identity] = buffer.copy_(tensor)
                self._spare.setdefault(layout, []).append(buffer)
            return copies[identity]

        return map_tensors(copy, state)


def _write_single_file(
    content: dict[str, Any], path: str, after_write: Callable[[], None] = lambda: None
) -> None:
    write = sharded.replace_with_file if sharded.is_sharded(path) else write_archive
    write(content, path, after_write)


def _require_finite(model: nn.Module, weights: Iterable[tuple[str, Any]], path: str) -> None:
    if name := non_finite_weight(model, weights):
        raise NonFiniteError(
            f"{name} is no longer finite, so {path} was not written. Earlier checkpoints are "
            "intact. Lower the learning rate or clip gradients."
        )


def non_finite_weight(model: nn.Module, weights: Iterable[tuple[str, Any]]) -> str | None:
    """Return the first name that must not be saved.

    A buffer or a frozen weight may hold infinities, as an attention mask does, but no NaN.
    """
    trained = {plain_name(model, name) for name, p in model.named_parameters() if p.requires_grad}
    for name, value in weights:
        if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            continue
        value = torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
        if not value.is_floating_point() or not value.numel():
            continue
        extremes = map(float, torch.aminmax(value.float() if value.element_size() == 1 else value))
        if any(math.isnan(x) or (math.isinf(x) and name in trained) for x in extremes):
            return name
    return None
