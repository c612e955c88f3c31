"""A list as a data set."""

import copy as copying
import io
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset


class _Pickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # Pickling a tensor directly is slow, and for a view it saves the whole storage.
        if type(obj) is not torch.Tensor:
            return NotImplemented
        try:
            return torch.from_numpy, (obj.numpy().copy(),)
        except (TypeError, RuntimeError):
            return obj.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)


class _PickledList:
    """Samples pickled into one buffer.

    Reading a Python object writes to its reference count, so forked workers would each end up
    with a private copy of a list. Reading from a buffer writes nothing.
    """

    def __init__(self, samples: Iterable[Any]) -> None:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer, pickle.HIGHEST_PROTOCOL)
        bounds = [0]
        for sample in samples:
            pickler.dump(sample)
            pickler.clear_memo()
            bounds.append(buffer.tell())
        self._bounds = np.array(bounds)
        self._bytes = buffer.getvalue()

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        return pickle.loads(self._bytes[self._bounds[index] : self._bounds[index + 1]])


class DatasetFromList(Dataset[Any]):
    """A data set over `lst`.

    Args:
        copy: return deep copies, so that a mapper may change a sample.
        serialize: hold the samples pickled. That also copies them, and workers share the memory.
            A callable is given the list and returns the sequence to hold instead.
    """

    def __init__(
        self,
        lst: Sequence[Any],
        copy: bool = True,
        serialize: bool | Callable[[Sequence[Any]], Any] = True,
    ) -> None:
        pack = serialize if callable(serialize) else _PickledList
        self._samples = pack(lst) if serialize else lst
        self._copy = copy and not serialize

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        sample = self._samples[index]
        return copying.deepcopy(sample) if self._copy else sample
