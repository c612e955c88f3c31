"""A loader that is not split over the ranks is dealt to them, in one order on any number."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from engine import comm
from engine.data import TrainingSampler
from engine.data.dealing import is_split, share_of
from engine.data.readers.generators import global_states
from engine.utils import seed_all_rng
from tests import loaders
from tests.loaders import ONE, SIZE, Samples, indices_in, noise, pair, shuffled, train


class Whole(IterableDataset):
    def __iter__(self):
        return (pair(index, noise()) for index in torch.randperm(20).tolist())


class Counted(loaders.Positioned):
    def __iter__(self):
        while self.position < 20:
            self.position += 1
            yield pair(self.position, noise())
        self.position = 0


def five_batches(**options):
    return DataLoader(Samples(), 5, shuffle=True, **options)


WHOLE = {
    "shuffled": five_batches,
    "workers": lambda: five_batches(**ONE),
    "persistent": lambda: five_batches(**loaders.KEPT),
    "generator": lambda: five_batches(generator=torch.Generator().manual_seed(comm.get_rank())),
    "buckets": lambda: DataLoader(Samples(), batch_sampler=loaders.Buckets(np.random.shuffle)),
    "one batch": lambda: DataLoader(Samples(), SIZE, shuffle=True),
    "stream": lambda: DataLoader(Whole(), 4),
    "state": lambda: DataLoader(Counted(), 4),
    "list": lambda: [pair(index) for index in range(5)],
    "wrapper": lambda: loaders.Wrapper(five_batches()),
    "iterator": lambda: (pair(index) for index in itertools.count()),
}


def dealt(name, steps, folder="", **options):
    return train(lambda: share_of(WHOLE[name]()), steps, folder, dropout=0.0, **options)


def train_all_and_stop_halfway(folder, names):
    return {name: (dealt(name, 8), dealt(name, 3, folder / name)) for name in names}


def resume_all(folder, names):
    return {name: dealt(name, 6, folder / name) for name in names}


def interleaved(by_rank):
    return [batch for step in zip(*by_rank, strict=True) for batch in step]


@pytest.mark.parametrize(
    "names", [["shuffled", "state", "wrapper"], pytest.param([*WHOLE], marks=pytest.mark.slow)]
)
def test_two_ranks_get_the_batches_of_one_and_resume_on_any_number(run_ranks, tmp_path, names):
    by_rank = run_ranks(train_all_and_stop_halfway, 2, tmp_path, names)
    resumed = run_ranks(resume_all, 2, tmp_path, names)
    for name in names:
        alone = dealt(name, 8, accumulate_steps=2)
        unbroken = [each[name][0] for each in by_rank]
        assert interleaved(each.seen for each in unbroken) == alone.seen, name
        assert [(each.epochs, each.warnings) for each in unbroken] == 2 * [(alone.epochs, "")]
        torch.testing.assert_close(unbroken[0].weights, alone.weights, rtol=1e-4, atol=1e-6)
        assert interleaved(each[name].seen for each in resumed) == alone.seen[6:12], name
        last = dealt(name, 8, tmp_path / name, accumulate_steps=2)
        assert (last.seen, last.warnings) == (alone.seen[12:], ""), name


@pytest.mark.parametrize("options", [{}, ONE, loaders.KEPT])
def test_the_order_is_a_plain_loops_whatever_the_model_draws(options):
    def make():
        random.seed(5), torch.manual_seed(5)
        return shuffled(Samples(float), **options)

    loader = make()
    expected = [batch.tolist() for _ in range(3) for batch in loader]
    assert train(lambda: share_of(make()), 18).seen == expected


def test_a_second_share_has_another_order():
    first, second = (next(iter(share_of(shuffled()))).tolist() for _ in "ab")
    assert indices_in([first]) != indices_in([second])


def own_reads():
    share = share_of(five_batches())
    batches = [batch.tolist() for batch in itertools.islice(share, 5)]
    split = share_of(loaders.distributed())
    lengths = share.batches_per_epoch, split.batches_per_epoch
    endless = share_of(loaders.built(dataset=Samples())), share_of(DataLoader(Whole()))
    read_only_own = share.dataset.reads == sum(indices_in(batches), [])  # noqa: RUF017
    return read_only_own, *lengths, *(each.batches_per_epoch for each in endless)


class ByRank(Samples):
    def __getitem__(self, index):
        return 2 * index + comm.get_rank()


def with_attributes(**attributes):
    vars(dataset := Samples()).update(attributes)
    return DataLoader(dataset, 4)


def kinds_that_are_split():
    rank, numbers = comm.get_rank(), torch.arange(20)
    seed_all_rng(rank)
    split = {
        "distributed": loaders.distributed(),
        "wrapped distributed": loaders.Wrapper(loaders.distributed()),
        "own": loaders.built(dataset=Samples()),
        "stream sampler": DataLoader(Samples(), 4, sampler=TrainingSampler(SIZE)),
        "own indices": DataLoader(Samples(), batch_sampler=[[rank], [rank + 2]]),
        "shard": with_attributes(is_shard=True),
        "subset": shuffled(Subset(Samples(), range(rank, SIZE, 2))),
        "tensors": shuffled(TensorDataset(numbers[rank::2])),
        "list": shuffled(numbers[rank::2].tolist()),
        "asks for its rank": shuffled(ByRank()),
        "stream": DataLoader(loaders.Stream(), 2),
        "state": loaders.built(dataset=loaders.Positioned()),
        "state, workers": DataLoader(loaders.Positioned(), 2, **ONE),
        "batches": [pair(rank)],
    }
    whole = {name: make() for name, make in WHOLE.items()}
    whole["other path"] = with_attributes(root=f"/scratch/{rank}")
    whole["unseeded noise"] = with_attributes(rank=rank, draw=lambda: random.Random().random())
    before = global_states()
    answers = {name: is_split(loader) for name, loader in split.items()}
    wrong = [name for name in split if not answers[name]]
    wrong += [name for name, loader in whole.items() if is_split(loader)]
    unchanged = [
        global_states() == before,
        split["state"].dataset.position == whole["state"].dataset.position == 0,
        whole["buckets"].batch_sampler.buckets == WHOLE["buckets"]().batch_sampler.buckets,
        whole["generator"].generator.get_state().equal(WHOLE["generator"]().generator.get_state()),
        next(whole["iterator"])[0].item() == 0,
    ]
    return wrong, unchanged, own_reads()


def test_split_loaders_are_told_from_whole_ones_and_a_rank_reads_only_its_own(run_ranks):
    expected = [], 5 * [True], (True, 2.5, 6, 5.5, None)
    assert run_ranks(kinds_that_are_split, 2) == 2 * [expected]
