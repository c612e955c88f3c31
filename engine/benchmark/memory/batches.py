"""The batches of a dry run: the first or largest of the config's loader, or synthetic ones."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch

from engine.memory.torch_internals import without_dispatch_modes
from engine.utils.tensors import map_tensors, tensors_in

from .data_scan import DataScan


@dataclass(frozen=True)
class SampleSpec:
    """The shapes and dtypes of one synthetic `(input, target)` sample."""

    input: tuple[int, ...]
    input_dtype: torch.dtype
    target: tuple[int, ...]
    target_dtype: torch.dtype

    def batch(self, size: int) -> list[torch.Tensor]:
        """Noise for floating-point inputs; otherwise zeros, which are valid labels or tokens."""
        make = torch.randn if self.input_dtype.is_floating_point else torch.zeros
        return [
            make(size, *self.input, dtype=self.input_dtype),
            torch.zeros(size, *self.target, dtype=self.target_dtype),
        ]


class CachedBatches:
    """Micro-batches that are fetched once, and then replayed at any batch size.

    Args:
        steps: the number of updates to fetch data for.
        scan: if it finds batches of different sizes, the largest replace the first.
        shapes: if given, synthetic data replaces the loader's.
    """

    def __init__(self, steps: int, scan: DataScan, shapes: SampleSpec | None = None) -> None:
        self.scan, self.shapes = scan, shapes
        self._steps = steps
        self._fetched: list[Any] = []
        self._size = 0

    def fetch(self, build_loader: Callable[[], Iterable[Any]], size: int, per_step: int) -> None:
        """Load batches of `size`, on the first call only. A tracker does not record them."""
        if self._fetched:
            return
        with without_dispatch_modes():
            loader = [self.shapes.batch(size)] if self.shapes else build_loader()
            batches = iter(loader)
            self._fetched = list(itertools.islice(batches, self._steps * per_step))
            if not self.shapes:
                self.scan.run(loader, self._fetched, batches, per_step)
        if self.scan.sizes_vary:
            self._fetched = self.scan.largest()
        self._size = size

    def stream(self, size: int, copy: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[Any]:
        """Endless batches of `size`. `copy` allocates each one anew, as a loader would."""
        for batch in itertools.cycle(self._fetched):
            yield resized(map_tensors(copy, batch), self._size, size)


def resized(batch: Any, old: int, new: int) -> Any:
    """A batch of `old` samples, stacked or in lists, cut to its `new` largest or repeated."""
    if old == new:
        return batch
    sizes = [0] * old

    def measure(samples: Any) -> None:
        for index, sample in enumerate(samples):
            sizes[index] += sum(tensor.numel() for tensor in tensors_in(sample))

    _map_samples(batch, old, measure, lambda tensor: tensor)
    order = sorted(range(old), key=lambda index: -sizes[index]) if new < old else range(old)
    chosen = [order[index % old] for index in range(new)]
    return _map_samples(
        batch,
        old,
        lambda samples: [map_tensors(torch.clone, samples[index]) for index in chosen],
        lambda stacked: stacked[torch.tensor(chosen)],
    )


def _map_samples(
    batch: Any, size: int, listed: Callable[[Any], Any], stacked: Callable[[torch.Tensor], Any]
) -> Any:
    """Apply the functions to the lists and to the tensors that hold the `size` samples."""
    if isinstance(batch, list | tuple) and len(batch) == size and not _is_stacked(batch, size):
        return listed(batch)
    if type(batch) in (list, tuple):
        return type(batch)(_map_samples(part, size, listed, stacked) for part in batch)
    if type(batch) is dict:
        return {key: _map_samples(part, size, listed, stacked) for key, part in batch.items()}
    return map_tensors(lambda t: stacked(t) if t.shape[:1] == (size,) else t, batch)


def _is_stacked(parts: Any, size: int) -> bool:
    """Whether a sequence of length `size` holds stacked fields, like `(x, y)`, and not samples."""
    return all(
        not isinstance(part, Mapping) and isinstance(part, Sized) and len(part) == size
        for part in parts
    ) and bool(tensors_in(parts))
