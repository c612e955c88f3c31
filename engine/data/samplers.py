"""Samplers, which map each position in the stream to a sample's index."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import Sampler

from engine import comm
from engine.mesh import current_mesh
from engine.utils import InputError

from .counter_random import CounterRandom


class StreamSampler(Sampler[int]):
    """An endless stream of indices, in epochs of `epoch_size`, that depends on `seed` alone.

    Any position can be looked up directly, so a resume is exact and replays no data.
    A subclass implements `epoch_indices`. Iterating yields this rank's share of the stream.
    With no `seed` the ranks agree on one, so all of them must construct the sampler.
    """

    def __init__(self, epoch_size: int, seed: int | None = None) -> None:
        if epoch_size < 1:
            raise InputError("The training data has no samples.")
        self.epoch_size = epoch_size
        self.seed = comm.shared_random_seed() if seed is None else int(seed)
        self._mesh = current_mesh()
        self._cached: tuple[tuple[int, int], torch.Tensor] | None = None

    def epoch_indices(self, epoch: int) -> torch.Tensor:
        """Return the `epoch_size` indices of `epoch`. Use `generator(epoch)` for randomness."""
        raise NotImplementedError

    def generator(self, epoch: int) -> torch.Generator:
        """Return a new generator that depends on the seed and on `epoch`."""
        (seed,) = CounterRandom(~self.seed, range(epoch, epoch + 1)).seeds()
        return torch.Generator().manual_seed(seed)

    def indices(self, positions: range) -> torch.Tensor:
        """Return the sample indices at `positions`."""
        parts = []
        while positions:
            epoch, offset = divmod(positions.start, self.epoch_size)
            if self._cached is None or self._cached[0] != (self.seed, epoch):
                self._cached = (self.seed, epoch), self.epoch_indices(epoch)
            stop = offset + positions.stop - positions.start
            parts.append(self._cached[1][offset : stop : positions.step])
            positions = positions[parts[-1].shape[0] :]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def substitutes(self, position: int) -> torch.Tensor:
        """Return the indices to try in turn, if the sample at `position` fails to load."""
        first = position - position % self.epoch_size
        (shift,) = CounterRandom(self.seed ^ 2, range(position, position + 1)).seeds()
        return self.indices(range(first, first + self.epoch_size)).roll(shift % self.epoch_size)

    def __iter__(self) -> Iterator[int]:
        rank, ranks = self._mesh.data_rank, self._mesh.data_size
        for start in itertools.count(rank, 1024 * ranks):
            yield from self.indices(range(start, start + 1024 * ranks, ranks)).tolist()


class TrainingSampler(StreamSampler):
    """Yields each of `size` indices once in every epoch, in a new order if `shuffle`."""

    def __init__(self, size: int, shuffle: bool = True, seed: int | None = None) -> None:
        if not isinstance(size, int):
            raise TypeError(f"TrainingSampler takes the number of samples, not {type(size)}.")
        super().__init__(size, seed)
        self._shuffle = shuffle

    def epoch_indices(self, epoch: int) -> torch.Tensor:
        if self._shuffle:
            return torch.randperm(self.epoch_size, generator=self.generator(epoch))
        return torch.arange(self.epoch_size)


class RepeatFactorTrainingSampler(StreamSampler):
    """Sample i appears `repeat_factors[i]` times in an epoch, rounded up or down at random."""

    def __init__(
        self, repeat_factors: torch.Tensor, *, shuffle: bool = True, seed: int | None = None
    ) -> None:
        self._factors = torch.as_tensor(repeat_factors, dtype=torch.float64)
        super().__init__(round(self._factors.sum().item()), seed)
        self._shuffle = shuffle

    def epoch_indices(self, epoch: int) -> torch.Tensor:
        # Systematic sampling picks those to round up, so that every epoch has the same length.
        generator = self.generator(epoch)
        repeats = self._factors.floor().long()
        if extra := self.epoch_size - int(repeats.sum()):
            order = torch.randperm(len(repeats), generator=generator)
            bounds = self._factors.frac()[order].cumsum(0)
            start = torch.rand(1, generator=generator, dtype=torch.float64)
            marks = (torch.arange(extra) + start) * (bounds[-1] / extra)
            chosen = order[torch.searchsorted(bounds[:-1], marks, right=True)]
            repeats += chosen.bincount(minlength=len(repeats))
        indices = torch.repeat_interleave(repeats)
        if self._shuffle:
            return indices[torch.randperm(self.epoch_size, generator=generator)]
        return indices

    @staticmethod
    def repeat_factors_from_category_frequency(
        dataset_dicts: Iterable[Mapping[str, Any]], repeat_thresh: float, sqrt: bool = True
    ) -> torch.Tensor:
        """Return each sample's factor, from the rarest `category_id` among its `annotations`.

        A category in a fraction f of the samples has the factor `repeat_thresh / f`, or its square
        root if `sqrt`, and at least 1 (Gupta et al., "LVIS", 2019).
        """
        present = [{a["category_id"] for a in sample["annotations"]} for sample in dataset_dicts]
        factors = {}
        for category, count in Counter(itertools.chain.from_iterable(present)).items():
            rarity = repeat_thresh * len(present) / count
            factors[category] = max(1.0, math.sqrt(rarity) if sqrt else rarity)
        return torch.tensor([max((factors[c] for c in own), default=1.0) for own in present])


class AspectRatioSampler(StreamSampler):
    """Reorders each epoch of `base` so that a global batch is all wide or all tall images.

    An epoch keeps its samples, and the order depends on the seed and `batch_size` alone, so any
    number of ranks sees the same stream. Only the batches at an epoch's ends can be mixed.
    """

    def __init__(self, base: StreamSampler, is_wide: torch.Tensor, batch_size: int) -> None:
        super().__init__(base.epoch_size, base.seed)
        self._base, self._is_wide, self._batch_size = base, is_wide, batch_size

    def epoch_indices(self, epoch: int) -> torch.Tensor:
        self._base.seed = self.seed  # a resume restores only this sampler's seed
        indices, size = self._base.epoch_indices(epoch), self._batch_size
        carry = -epoch * self.epoch_size % size  # these complete the previous epoch's last batch
        head, rest = indices[:carry], indices[carry:]
        batches, leftovers = [], []
        for wide in (True, False):
            places = (self._is_wide[rest] == wide).nonzero().flatten()
            whole = len(places) // size * size
            batches.append(places[:whole].reshape(whole // size, size))
            leftovers.append(places[whole:])
        merged = torch.cat(batches)
        in_turn = merged[merged[:, -1].argsort()]  # by the position of each batch's last image
        return torch.cat([head, rest[torch.cat([in_turn.flatten(), *leftovers])]])

    def substitutes(self, position: int) -> torch.Tensor:
        own, others = self.indices(range(position, position + 1)), super().substitutes(position)
        return others[(self._is_wide[others] != self._is_wide[own]).argsort(stable=True)]


class ShardSampler(StreamSampler):
    """Gives each rank all of `base`, which samples that rank's own shard.

    An epoch lasts as long as the longest shard, and shorter ones repeat a few samples in it. All
    ranks must construct this.
    """

    def __init__(self, base: StreamSampler) -> None:
        longest = max(comm.all_gather(base.epoch_size))
        super().__init__(longest * current_mesh().data_size, base.seed)
        self._base = base

    def epoch_indices(self, epoch: int) -> torch.Tensor:
        self._base.seed = self.seed  # a resume restores only this sampler's seed
        own = self._base.epoch_indices(epoch)
        return own[torch.arange(self.epoch_size) // self._mesh.data_size % len(own)]


class InferenceSampler(Sampler[int]):
    """This rank's contiguous share of `range(size)`. Nothing is padded, so it may be empty."""

    def __init__(self, size: int) -> None:
        mesh = current_mesh()
        rank, (each, spare) = mesh.data_rank, divmod(size, mesh.data_size)
        start = rank * each + min(rank, spare)
        self._share = range(start, start + each + (rank < spare))

    def __iter__(self) -> Iterator[int]:
        return iter(self._share)

    def __len__(self) -> int:
        return len(self._share)
