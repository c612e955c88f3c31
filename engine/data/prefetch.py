"""Copies the next batch to the GPU while the current step runs."""

from collections.abc import Iterator
from typing import Any

import torch

from engine.utils.layouts import is_strided
from engine.utils.tensors import tensors_in, to_device


def on_device(batches: Iterator[Any], device: torch.device | None) -> Iterator[Any]:
    """Return an iterator that moves each of the endless `batches` from the CPU to `device`."""
    if device is None or device.type == "cpu":
        return batches
    if device.type == "cuda":
        return _on_side_stream(batches, device)
    return (to_device(batch, device) for batch in batches)


def _on_side_stream(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    side = torch.cuda.Stream(device)

    def begin_copy() -> Any:
        batch = next(batches)
        with torch.cuda.stream(side):
            return to_device(batch, device, pin=True)

    upcoming = begin_copy()
    while True:
        main = torch.cuda.current_stream(device)
        main.wait_stream(side)
        batch = upcoming
        for tensor in tensors_in(batch):
            if tensor.is_cuda and is_strided(tensor):
                tensor.record_stream(main)
        # The next copy may reuse freed memory, even of objects whose tensors were not found
        # above, so it waits for the work queued so far. It still overlaps with this batch's step.
        side.wait_stream(main)
        try:
            upcoming = begin_copy()
        except Exception:
            yield batch  # the error belongs to the next step
            raise
        yield batch
