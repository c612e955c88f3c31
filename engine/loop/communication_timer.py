"""Estimating how long the steps wait for DDP's average of the gradients."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from time import perf_counter
from typing import Any

import torch
from torch.optim import Optimizer

from engine.parallel.optimizer_state import trained_parameters

_EARLY_SAMPLES = 8  # so that a short run has some
_PERIOD = 53  # a prime, so that the samples do not coincide with what hooks do periodically
_NOT_TIMED = nullcontext()


class _HostEvent:
    """The interface of `torch.cuda.Event`, on the host's clock."""

    def record(self, _stream: None) -> None:
        self._at = perf_counter()

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._at - self._at)


class CommunicationTimer:
    """Times a few backward passes, from their last gradient to their end.

    That is the communication that computation does not hide, with any wait for a slower rank. On a
    GPU it is timed with events, which no step waits for.
    """

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._passes = self._sampled_at = self._covered = 0
        self._seconds = 0.0
        self._unread: deque[tuple[Any, Any, int]] = deque()

    def around_passes(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Return the context in which to compute and average the gradients of `optimizer`."""
        self._passes += 1
        # The first pass is left out, since it includes one-time setup.
        is_due = 1 < self._passes <= 1 + _EARLY_SAMPLES or self._passes % _PERIOD == 0
        return self._sample(optimizer) if self._enabled and is_due else _NOT_TIMED

    def seconds(self) -> float | None:
        """Return the estimate for all passes, or None if none was timed. It waits for the GPU."""
        self._read(wait=True)
        return self._seconds * self._passes / self._covered if self._covered else None

    @contextmanager
    def _sample(self, optimizer: Optimizer) -> Iterator[None]:
        trained = trained_parameters(optimizer)
        stream = next((torch.cuda.current_stream(p.device) for p in trained if p.is_cuda), None)
        start: Any = torch.cuda.Event(enable_timing=True) if stream else _HostEvent()
        end: Any = torch.cuda.Event(enable_timing=True) if stream else _HostEvent()
        has_gradient = False

        def on_gradient(_: torch.Tensor) -> None:
            nonlocal has_gradient
            has_gradient = True
            start.record(stream)

        with ExitStack() as hooks:
            for parameter in trained:
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(on_gradient))
            yield
            end.record(stream)
        if has_gradient:
            self._unread.append((start, end, self._passes - self._sampled_at))
            self._sampled_at = self._passes
        self._read(wait=False)

    def _read(self, wait: bool) -> None:
        """Each sample stands for the passes since the one before it."""
        while self._unread and (wait or self._unread[0][1].query()):
            start, end, passes = self._unread.popleft()
            if not end.query():
                end.synchronize()
            self._seconds += passes * start.elapsed_time(end) / 1000
            self._covered += passes
