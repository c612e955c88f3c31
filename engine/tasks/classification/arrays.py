"""Data sets of small images in memory, which are fetched and augmented a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.utils.data import Dataset

from engine.data import CounterRandom

Batch = tuple[torch.Tensor, torch.Tensor]


class ImageArrays(Dataset):
    """`(image, label)` pairs, with images as floats from 0 to 1.

    A subclass provides `images`, bytes of shape (N, channels, height, width), and `labels`,
    which index `classes`.
    """

    deterministic = True
    classes: Sequence[str]
    images: torch.Tensor
    labels: torch.Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Batch:
        return self.images[index] / 255, self.labels[index]

    def fetch_batch(self, indices: torch.Tensor, random: CounterRandom) -> Batch:
        return self[indices]


@dataclass(eq=False)
class AugmentedArrays(Dataset):
    """Fetches batches of uint8 images, each image shifted and flipped at random.

    Args:
        flip_axes: each of these axes is flipped in half of the images.
        max_shift: an image moves by up to this many pixels each way; black fills the gap.
    """

    images: torch.Tensor
    labels: torch.Tensor
    flip_axes: Sequence[int] = ()
    max_shift: int = 0

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Batch:
        """One sample, without augmentation."""
        return self.images[index], self.labels[index]

    def fetch_batch(self, indices: torch.Tensor, random: CounterRandom) -> Batch:
        # On arrays this small, NumPy's calls cost a fraction of torch's.
        rows = indices.numpy()
        images = self.images.numpy().take(rows, axis=0)
        if self.flip_axes or self.max_shift:
            images = self._augment(images, random)
        return torch.from_numpy(images), torch.from_numpy(self.labels.numpy()[rows])

    def _augment(self, images: np.ndarray, random: CounterRandom) -> np.ndarray:
        draws = random.uniform(len(self.flip_axes) + (2 if self.max_shift else 0)).numpy()
        for column, axis in enumerate(self.flip_axes):
            chosen = draws[:, column] < 0.5
            images[chosen] = np.flip(images[chosen], axis)
        if not self.max_shift:
            return images
        margin = (self.max_shift, self.max_shift)
        padded = np.pad(images, ((0, 0), (0, 0), margin, margin))
        windows = sliding_window_view(padded, images.shape[2:], axis=(2, 3))
        top, left = (draws[:, -2:] * (2 * self.max_shift + 1)).astype(np.int64).T
        return np.ascontiguousarray(windows[np.arange(len(images)), :, top, left])
