"""The batches of a rehearsal: a few of the config's own, or made-up ones."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from engine.memory.operators import unobserved
from engine.utils.tensors import map_tensors, tensors_in


@dataclass(frozen=True)
class Shapes:
    """The form of one made-up `(input, target)` sample."""

    input: tuple[int, ...]
    input_dtype: torch.dtype
    target: tuple[int, ...]
    target_dtype: torch.dtype

    def batch(self, size: int) -> list[torch.Tensor]:
        """Noise as the input, unless that is of whole numbers. Zero is a valid class or token."""
        make = torch.randn if self.input_dtype.is_floating_point else torch.zeros
        return [
            make(size, *self.input, dtype=self.input_dtype),
            torch.zeros(size, *self.target, dtype=self.target_dtype),
        ]


class Batches:
    """Micro-batches that are fetched once, and then served again and again, at any size.

    Args:
        steps: the number of updates to fetch data for.
        shapes: make the data up, in this form.
    """

    def __init__(self, steps: int, shapes: Shapes | None = None) -> None:
        self.shapes = shapes
        self._steps = steps
        self._fetched: list[Any] = []
        self._size = 0

    def fetch(self, build_loader: Callable[[], Iterable[Any]], size: int, per_step: int) -> None:
        """Take batches of `size` from the loader, if that has not been done. No tracker sees it."""
        if self._fetched:
            return
        with unobserved():
            loader = [self.shapes.batch(size)] if self.shapes else build_loader()
            self._fetched = list(itertools.islice(loader, self._steps * per_step))
        self._size = size

    def stream(self, size: int, copy: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[Any]:
        """Batches of `size` without end, each made anew by `copy`, as a loader's would be."""
        for batch in itertools.cycle(self._fetched):
            yield resized(map_tensors(copy, batch), self._size, size)


def resized(batch: Any, old: int, new: int) -> Any:
    """A batch of `old` samples, stacked or in lists, cut or repeated to make one of `new`."""
    if old == new:
        return batch
    if isinstance(batch, list | tuple) and len(batch) == old and not _is_stacked(batch, old):
        return [map_tensors(torch.clone, batch[index % old]) for index in range(new)]
    if type(batch) in (list, tuple):
        return type(batch)(resized(part, old, new) for part in batch)
    if type(batch) is dict:
        return {key: resized(part, old, new) for key, part in batch.items()}
    return map_tensors(lambda t: t[torch.arange(new) % old] if t.shape[:1] == (old,) else t, batch)


def _is_stacked(parts: Any, size: int) -> bool:
    """Whether a sequence that is as long as the batch is rather its fields, as `(x, y)` is."""
    return all(
        not isinstance(part, Mapping) and hasattr(part, "__len__") and len(part) == size
        for part in parts
    ) and bool(tensors_in(parts))
