"""Loads text files as data sets of fixed-length byte windows."""

import functools
import os
from collections.abc import Sequence

import torch
from torch.utils.data import Dataset

from engine.data import CounterRandom, DatasetCatalog
from engine.utils import InputError, PathManager, read_text

VOCABULARY = 256  # UTF-8 bytes cover every language without a tokenizer
PADDING = -100  # a target that cross_entropy ignores
_HELD_OUT = 0.1


class TextWindows(Dataset):
    """`(bytes, bytes shifted by one)` pairs. Each byte but the first is a target exactly once.

    Args:
        whole_only: leave out a last window that would need padding.
    """

    deterministic = True

    def __init__(self, text: torch.Tensor, length: int, whole_only: bool) -> None:
        self._text, self._length = text, length
        self._count = (len(text) - 1 + (0 if whole_only else length - 1)) // length

    def __len__(self) -> int:
        return max(self._count, 0)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        inputs, targets = self.fetch_batch(torch.tensor([range(len(self))[index]]))
        return inputs[0], targets[0]

    def fetch_batch(
        self, indices: torch.Tensor, random: CounterRandom | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        places = indices[:, None] * self._length + torch.arange(self._length + 1)
        values = self._text[places.clamp(max=len(self._text) - 1)].long()
        targets = values.masked_fill(places >= len(self._text), PADDING)
        return values[:, :-1].contiguous(), targets[:, 1:].contiguous()


def load_windows(
    names: Sequence[str], split: Sequence[str], length: int, train: bool
) -> TextWindows:
    """Concatenate the texts `names`. The last tenth of each one in `split` is held out."""
    parts = []
    for name in names:
        text = _load_bytes(name)
        cut = len(text) - round(len(text) * _HELD_OUT)
        parts.append(text if name not in split else text[:cut] if train else text[cut:])
    joined = bytearray().join(parts)
    if len(joined) <= (length if train else 1):
        raise InputError(
            f"{', '.join(names) or 'DATASETS.TRAIN'} gives {len(joined)} bytes of text to "
            f"{'train' if train else 'test'} on, too few for MODEL.ARGS.CONTEXT {length}. Name a "
            "longer text file."
        )
    return TextWindows(torch.frombuffer(joined, dtype=torch.uint8), length, whole_only=train)


def register_files(names: Sequence[str]) -> None:
    """Register the `names` that are files. A resolver would claim other tasks' files too."""
    for name in names:
        path = os.path.expanduser(name)
        if name not in DatasetCatalog and PathManager.isfile(path):
            DatasetCatalog.register(name, functools.partial(read_text, path))


def _load_bytes(name: str) -> bytes:
    register_files([name])
    text = DatasetCatalog.get(name)
    if not isinstance(text, str):
        raise InputError(f"{name} is not text. Name a text file, or a data set that is a str.")
    return text.encode()


def _python_reference() -> str:
    from pydoc_data.topics import topics

    return "\n".join(topics[name] for name in sorted(topics))


DatasetCatalog.register("python_reference", _python_reference)  # the pages of Python's help()
