"""Any loader keeps the order of a plain loop, and resumes to the same bits or says why not."""

import itertools
import logging
import os
import random

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info

from engine import SimpleTrainer, comm
from engine.data.dealing import share_of
from engine.data.feed import make_feed
from engine.data.readers import generators
from engine.hooks import CallbackHook
from engine.mesh import Mesh
from engine.utils import seed_all_rng
from tests import loaders
from tests.loaders import (
    EXACT,
    INEXACT,
    MAP_STYLE,
    ONE,
    TWO,
    Network,
    Positioned,
    Samples,
    indices_in,
    pair,
    saved_trainer,
    shuffled,
    train,
)

STEPS = 15
QUICK = [
    *("shuffled", "shuffled, persistent", "own generator", "no batch size", "weighted"),
    *("buckets, torch", "buckets, torch, workers", "buckets, NumPy", "buckets, own generator"),
    *("eager", "endless", "data set's generator", "state", "state, restarting", "state, built"),
    *("stream", "stream, built", "list", "generator", "own __iter__", "datasets", "webdataset"),
]
slow = pytest.mark.slow


def kinds(names):
    return [pytest.param(name, marks=[] if name in QUICK else [slow]) for name in names]


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.WARNING, "engine")


def plain_loop(make_loader, steps):
    """Returns the batches of a hand-written loop, between which the same model draws."""
    seed_all_rng(0)
    network, loader = Network(), make_loader()

    def epochs():
        for epoch in itertools.count():
            for part in (getattr(loader, "sampler", None), getattr(loader, "dataset", None)):
                getattr(part, "set_epoch", int)(epoch)
            yield from loader

    for batch in itertools.islice(epochs(), steps):
        network(batch)
    return network.seen


def assert_resumes(make, folder, stops, **options):
    """Returns the unbroken run."""
    unbroken = train(make, stops[-1], **options)
    launches = [train(make, stop, folder, **options) for stop in stops]
    assert [batch for each in launches for batch in each.seen] == unbroken.seen
    assert (launches[-1].weights, launches[-1].epochs) == (unbroken.weights, unbroken.epochs)
    assert [each.warnings for each in launches if "exact" in each.warnings] == []
    assert saved_trainer(folder)["exact"]
    return unbroken


@pytest.mark.parametrize("name", kinds(EXACT))
def test_a_loader_keeps_its_order_and_resumes_in_an_epoch_and_at_its_end(tmp_path, name):
    def make():
        return EXACT[name](tmp_path)

    unbroken = assert_resumes(make, tmp_path, (6, 7, 8, STEPS))
    expected = plain_loop(make, STEPS)
    assert indices_in(unbroken.seen) == indices_in(expected)
    if name not in MAP_STYLE or not make().num_workers:  # the augmentation is the same too
        assert unbroken.seen == expected


@slow
@pytest.mark.parametrize("name", EXACT)
def test_a_loader_resumes_after_every_step_of_several_batches(tmp_path, name):
    assert_resumes(lambda: EXACT[name](tmp_path), tmp_path, range(1, 8), accumulate_steps=2)


def resume_on_two_ranks(folder, names):
    for name in names:
        os.makedirs(folder / name, exist_ok=True)
        make = lambda name=name: EXACT[name](folder / name)  # noqa: E731
        unbroken = train(make, 6, accumulate_steps=2)
        first, second = (train(make, stop, folder / name, accumulate_steps=2) for stop in (2, 6))
        assert (first.seen + second.seen, second.weights) == unbroken[:2], name
        assert first.warnings + second.warnings == "", name


def test_loaders_resume_on_two_ranks(run_ranks, tmp_path):
    run_ranks(resume_on_two_ranks, 2, tmp_path, ["distributed", "state", "stream"])


@pytest.mark.parametrize("name", INEXACT)
def test_what_cannot_be_exact_is_explained_and_marked(tmp_path, name):
    make, words, is_known = INEXACT[name]
    first = train(lambda: make(tmp_path), 8, tmp_path)
    assert (words in first.warnings) == (not saved_trainer(tmp_path)["exact"]) == is_known
    assert words in train(lambda: make(tmp_path), 9, tmp_path).warnings
    assert not saved_trainer(tmp_path)["exact"]


def train_until_killed(folder, name, kill_at):
    make = EXACT.get(name) or INEXACT[name][0]
    hooks = [loaders.killing_at(kill_at if comm.get_rank() == comm.get_world_size() - 1 else -1)]
    run = folder / "run" if kill_at else ""
    return train(lambda: make(folder), STEPS, run, *hooks, period=2)


def resume_after_the_kill(folder, name):
    resumed = train_until_killed(folder, name, -1)
    assert 0 < len(resumed.seen) < STEPS
    if name in INEXACT:
        assert INEXACT[name][1] in resumed.warnings
        return
    unbroken = train_until_killed(folder, name, None)
    assert resumed[:3] == (unbroken.seen[-len(resumed.seen) :], *unbroken[1:3])
    assert "exact" not in resumed.warnings


@slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", EXACT | INEXACT)
def test_a_killed_run_gives_the_same_bits_or_the_warning(run_ranks, tmp_path, name, ranks):
    # With a restart, even one rank is a process of its own. That attempt is killed too.
    with pytest.raises(SystemExit):
        run_ranks(train_until_killed, ranks, tmp_path, name, 9, max_restarts=int(ranks == 1))
    run_ranks(resume_after_the_kill, ranks, tmp_path, name)
    assert saved_trainer(tmp_path / "run")["exact"] == (name in EXACT)


@pytest.mark.parametrize("make", [shuffled, lambda: DataLoader(Positioned(), 4)])
def test_a_resume_reads_no_skipped_sample(tmp_path, make):
    train(make, 3, tmp_path)
    loader = make()
    resumed = train(lambda: loader, 5, tmp_path)
    assert loader.dataset.reads == [index for batch in indices_in(resumed.seen) for index in batch]


def test_augmentation_depends_on_the_position_and_not_on_the_workers(tmp_path):
    unbroken = train(lambda: shuffled(**ONE), 9)
    train(lambda: shuffled(**ONE), 2, tmp_path)
    resumed = train(lambda: shuffled(**TWO), 9, tmp_path)
    assert (resumed.seen, resumed.warnings) == (unbroken.seen[2:], "")
    assert len({drawn for batch in unbroken.seen for _, drawn in batch}) == 22 + 12


def test_the_loader_is_left_as_it_was_and_its_worker_init_fn_gets_its_data_set():
    def initialize(_worker):
        get_worker_info().dataset.draw = lambda: 7

    loader = DataLoader(Samples(), 4, worker_init_fn=initialize, **ONE)
    before = dict(vars(loader))
    assert train(lambda: loader, 2).seen[1] == [[index, 7] for index in range(4, 8)]
    assert vars(loader) == before and len(list(loader)) == 6


def test_a_sampler_that_draws_too_often_to_log_still_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(generators, "_LONGEST_LOG", 3)
    assert_resumes(lambda: EXACT["endless"](None), tmp_path, (2, 3, 4, 8, 10))
    assert len(saved_trainer(tmp_path)["ranks"][0]["data"]["indices"]["pass"]["draws"]) == 3


class Failing:
    """A collate function that fails for its `at`-th batch."""

    def __init__(self, at):
        self.calls = itertools.count(-at)

    def __call__(self, samples):
        if next(self.calls) == 0:
            raise OSError("the disk is gone")
        return torch.stack(samples)


FAILING = {
    "indices": lambda collate: shuffled(collate_fn=collate),
    "no augmentation": lambda collate: shuffled(Samples(float), collate_fn=collate, **ONE),
    "generator": lambda collate: shuffled(Samples(random.Random(0).random), collate_fn=collate),
    "buckets": lambda collate: DataLoader(
        Samples(), batch_sampler=loaders.Buckets(loaders.torch_shuffle), collate_fn=collate
    ),
    "state": lambda collate: DataLoader(Positioned(), 4, collate_fn=collate),
    "stream": lambda collate: DataLoader(loaders.Stream(), 4, collate_fn=collate),
}


@pytest.mark.parametrize("name", FAILING)
@pytest.mark.parametrize("dealt", [False, True])
def test_a_batch_that_fails_in_a_new_epoch_loses_no_step(tmp_path, name, dealt):
    def make(at=-1):
        # Workers count from 0 in each epoch, so they are told to fail once the first has begun.
        loader = FAILING[name](Failing(-1 if name == "no augmentation" else at))
        if name == "no augmentation" and at >= 0:
            hook.before_step = lambda: setattr(loader, "collate_fn", Failing(1))
        return share_of(loader) if dealt else loader

    hook = CallbackHook()
    unbroken = train(make, 4, accumulate_steps=4)
    with pytest.raises(OSError, match="disk is gone"):
        train(lambda: make(7), 4, tmp_path, hook, accumulate_steps=4)
    resumed = train(make, 4, tmp_path, accumulate_steps=4)
    assert resumed == unbroken._replace(seen=unbroken.seen[4:])


def test_tensors_that_are_indexed_at_once_give_torchs_batches():
    def make():
        tensors = torch.arange(30.0).view(5, 2, 3), torch.arange(5), torch.arange(5) > 2
        return DataLoader(
            TensorDataset(*tensors), 2, True, generator=torch.Generator().manual_seed(0)
        )

    batches = list(itertools.islice(make_feed(make(), torch.device("cpu")), 3))
    torch.testing.assert_close(batches, list(make()), rtol=0, atol=0, check_stride=True)


def test_a_sampler_that_shares_a_generator_with_the_model_needs_its_workers(tmp_path):
    def make(**options):
        return DataLoader(Samples(), 4, sampler=loaders.Endless(), **options)

    train(lambda: make(**ONE), 2, tmp_path)
    assert "prefetched batches from 2 to 4" in train(lambda: make(**TWO), 3, tmp_path).warnings


def test_an_ordinary_step_of_a_loader_that_draws_nothing_copies_no_generator():
    feed = make_feed(DataLoader(TensorDataset(torch.ones(8)), 2, shuffle=True), torch.device("cpu"))
    assert feed.needs_generators
    next(feed)
    assert not feed.needs_generators


def test_another_batch_size_goes_on_in_the_same_order_with_a_warning(tmp_path):
    first = train(shuffled, 3, tmp_path)
    second = train(lambda: DataLoader(Samples(), 2, shuffle=True), 9, tmp_path)
    assert "batches from 6 to 11" in second.warnings
    assert {index for batch in indices_in(first.seen + second.seen) for index in batch} == {
        *range(22)
    }


def test_a_data_set_with_state_ends_its_epoch_with_its_workers(tmp_path):
    first = train(lambda: DataLoader(Positioned(), 4, **TWO), 3, tmp_path)
    second = train(lambda: DataLoader(Positioned(), 4), 7, tmp_path)
    assert "workers from 2 to 0" in second.warnings
    *epoch, following = indices_in(first.seen + second.seen)
    assert sorted(itertools.chain(*epoch)) == [*range(22)] and following == [0, 1, 2, 3]


def stop_on_two_ranks(folder):
    return [train(lambda n=n: EXACT[n](None), 2, folder / n).seen for n in ("distributed", "state")]


def test_another_number_of_ranks_is_warned_of(run_ranks, tmp_path):
    (on_0, _), (on_1, _) = run_ranks(stop_on_two_ranks, 2, tmp_path)
    resumed = train(lambda: EXACT["distributed"](None), 10, tmp_path / "distributed")
    assert "ranks from 2 to 1" in resumed.warnings
    assert {*itertools.chain(*indices_in(on_0 + on_1 + resumed.seen))} == {*range(22)}
    resumed = train(lambda: EXACT["state"](None), 3, tmp_path / "state")
    assert "ranks from 2 to 1" in resumed.warnings and indices_in(resumed.seen) == [[0, 1, 2, 3]]


def first_batch_after(state, loader):
    feed = make_feed(loader, torch.device("cpu"))
    with loaders.collected_warnings() as messages:
        feed.load_state_dict({"passes": 1, "taken": 2} | state)
    return indices_in([next(feed).tolist()])[0], len(messages)


def test_the_states_of_version_0_1_load():
    built = loaders.built(2, dataset=Positioned())
    assert first_batch_after({"loader": {"position": 4}}, built) == ([4, 5], 1)  # no workers
    assert first_batch_after({"taken": 0}, DataLoader(Samples(), 2)) == ([0, 1], 1)
    for dataset in (Samples, Positioned):
        used, new = (loaders.torchdata_loader(dataset(), 2) for _ in "ab")
        list(itertools.islice(used, 2))
        assert first_batch_after({"loader": used.state_dict()}, new) == ([4, 5], 0)


def test_winding_shows_a_bar(tmp_path, capsys):
    for steps in (3, 4):
        train(lambda: EXACT["list"](None), steps, tmp_path)
    assert "Winding the data forward: 100%" in capsys.readouterr().err


def test_a_step_that_passes_over_a_bad_batch_resumes_after_it(tmp_path, monkeypatch):
    def collate(samples):
        if samples[0][0] == 4:
            raise OSError
        return torch.stack(samples)

    def run_step(trainer, run_step=SimpleTrainer.run_step):
        try:
            return run_step(trainer)
        except OSError:
            return run_step(trainer)

    class Own(DataLoader):
        def __iter__(self):
            return super().__iter__()

    monkeypatch.setattr(SimpleTrainer, "run_step", run_step)
    for kind in (DataLoader, Own):
        make = lambda kind=kind: kind(Samples(), 4, collate_fn=collate)  # noqa: E731
        assert_resumes(make, tmp_path / kind.__name__, (3, 7))


class Repeated(IterableDataset):
    def __iter__(self):
        return map(pair, range(20))


def warnings_of_identical_batches():
    class Labelled(Samples):
        def __getitem__(self, index):
            return super().__getitem__(index), index

    rank = comm.get_rank()
    made = {
        "stream": lambda: DataLoader(Repeated(), 2),
        "map": lambda: DataLoader(Samples(float), 2),
        "constant": lambda: [pair(1)] * 4,
        "shards": lambda: DataLoader(torch.arange(40.0).view(20, 2)[rank::2], 2),
        "other order": shuffled,
    }
    found = {name: train(make, 5).warnings for name, make in made.items()}
    feed = make_feed(DataLoader(Labelled(), 2), torch.device("cpu"))
    with loaders.collected_warnings() as messages:
        next(feed), next(feed), feed.compare_ranks(Mesh())
        feed.compare_ranks(Mesh(model_size=2))
    return found | {"augmented": "\n".join(messages)}


def test_ranks_with_identical_batches_are_told_the_cure_once(run_ranks):
    found = run_ranks(warnings_of_identical_batches, 2)[0]
    counts = {name: text.count("Ranks 0 and 1 get identical") for name, text in found.items()}
    assert {name: n for name, n in counts.items() if n} == {"stream": 1, "map": 1, "augmented": 1}
    assert "DistributedSampler" in found["map"] and "get_rank" in found["stream"]


def test_workers_with_identical_batches_are_told_the_cure():
    assert "get_worker_info" in train(lambda: DataLoader(Repeated(), 2, **TWO), 3).warnings
