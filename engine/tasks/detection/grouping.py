"""Batches of images of like shape, which need less padding."""

import torch

from engine.data import StreamSampler


class AspectRatioSampler(StreamSampler):
    """Reorders each epoch of `base` so that a global batch is all wide or all tall.

    An epoch keeps its samples, and the order depends on the seed and `batch_size` alone, so any
    number of ranks sees the same stream. Only the batches at an epoch's ends can be mixed.
    """

    def __init__(self, base: StreamSampler, is_wide: torch.Tensor, batch_size: int) -> None:
        super().__init__(base.epoch_size, base.seed)
        self._base, self._is_wide, self._batch_size = base, is_wide, batch_size

    def epoch_indices(self, epoch: int) -> torch.Tensor:
        self._base.seed = self.seed  # a resume restores ours
        indices, size = self._base.epoch_indices(epoch), self._batch_size
        owed = -epoch * self.epoch_size % size  # to the batch that the last epoch began
        head, rest = indices[:owed], indices[owed:]
        batches, leftovers = [], []
        for wide in (True, False):
            places = (self._is_wide[rest] == wide).nonzero().flatten()
            whole = len(places) // size * size
            batches.append(places[:whole].reshape(whole // size, size))
            leftovers.append(places[whole:])
        merged = torch.cat(batches)
        in_turn = merged[merged[:, -1].argsort()]  # each batch goes when its last image has come
        return torch.cat([head, rest[torch.cat([in_turn.flatten(), *leftovers])]])
