"""Writing a checkpoint while training goes on."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from engine.utils.tensors import map_tensors


class Snapshots:
    """Copies states to the CPU. Reusing the last copy's memory makes that many times faster."""

    def __init__(self) -> None:
        self._spare: dict[Any, list[torch.Tensor]] = {}

    def take(self, state: Any) -> Any:
        """A copy of `state`, which holds until the next call."""
        spare, self._spare = self._spare, {}
        copies: dict[Any, torch.Tensor] = {}

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            tensor = tensor.detach()
            if tensor.layout != torch.strided or tensor.is_quantized:
                return tensor.to("cpu", copy=True)
            form = (tensor.shape, tensor.stride(), tensor.dtype)
            # Tied weights stay tied. The ids hold, since `state` keeps the storages alive.
            identity = (id(tensor.untyped_storage()), tensor.storage_offset(), form)
            if identity not in copies:
                free = spare.get(form)
                buffer = free.pop() if free else torch.empty_like(tensor, device="cpu")
                copies[identity] = buffer.copy_(tensor)
                self._spare.setdefault(form, []).append(buffer)
            return copies[identity]

        return map_tensors(copy, state)


class BackgroundWork:
    """Runs one task at a time in a thread, and hands its error to the caller."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def start(self, task: Callable[[], None]) -> None:
        """Start `task`, once the previous one has ended."""

        def run() -> None:
            try:
                task()
            except BaseException as error:
                self._error = error

        self.wait()
        self._thread = threading.Thread(target=run, name="checkpoint")
        self._thread.start()

    def wait(self) -> None:
        """Wait for the task, and raise its error."""
        if self._thread:
            self._thread.join()
            self._thread = None
        self.check()

    def check(self) -> None:
        """Raise the task's error, if it has failed by now."""
        if self._error:
            error, self._error = self._error, None
            raise error
