import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

from engine import comm
from engine.config import get_cfg
from engine.data import (
    CounterRandom,
    DatasetCatalog,
    DatasetFromList,
    InferenceSampler,
    MetadataCatalog,
    RepeatFactorTrainingSampler,
    TrainingSampler,
    build_test_loader,
    build_train_loader,
)
from engine.data.build import use_model_collate
from engine.utils import InputError
from engine.utils.random_state import get_random_state
from tests.project import Noisy


def config(*words):
    cfg = get_cfg()
    cfg.merge_from_list(["SEED", 5, "MODEL.DEVICE", "cpu", "SOLVER.IMS_PER_BATCH", 6, *words])
    return cfg


def take(loader, count):
    return list(itertools.islice(loader, count))


def test_any_positions_can_be_looked_up_and_each_epoch_is_a_new_permutation():
    chance = random.Random(0)
    for _ in range(50):
        size, seed = chance.randint(1, 20), chance.randrange(2**40)
        stream = take(TrainingSampler(size, seed=seed), 200)
        epochs = [stream[start : start + size] for start in range(0, 5 * size, size)]
        assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
        assert size < 8 or len(set(map(tuple, epochs))) == 5
        positions = range(chance.randrange(100), chance.randint(101, 200), chance.randint(1, 30))
        looked_up = TrainingSampler(size, seed=seed).indices(positions)
        assert looked_up.tolist() == [stream[position] for position in positions]


def test_repeat_factors_hold_on_average_with_epochs_of_one_length():
    factors = torch.tensor([1.0, 1.25, 2.5, 0.25, 3.0])
    sampler = RepeatFactorTrainingSampler(factors, seed=1)
    counts = torch.stack([sampler.epoch_indices(e).bincount(minlength=5) for e in range(600)])
    assert counts.sum(1).eq(8).all()
    assert (counts - factors).abs().max() < 1
    torch.testing.assert_close(counts.float().mean(0), factors, rtol=0, atol=0.06)


def test_repeat_factors_follow_the_rarest_category():
    samples = [{"annotations": [{"category_id": c} for c in own]} for own in ([0], [0, 1], [0], [])]
    factors = RepeatFactorTrainingSampler.repeat_factors_from_category_frequency(samples, 1.0)
    assert factors.tolist() == pytest.approx([(4 / 3) ** 0.5, 2, (4 / 3) ** 0.5, 1])


def test_a_far_resume_reads_no_skipped_sample():
    class Counting(Noisy):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    loader = build_train_loader(config(), dataset=Counting(10, 1))
    loader.load_state_dict({"position": 6 * 1_000_000, "seed": 5})
    assert len(take(loader, 1)[0]["x"]) == loader.dataset.reads == 6


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_leaves_the_random_state_alone_and_augments_each_epoch_anew(workers):
    before = get_random_state()
    loader = build_train_loader(config("DATALOADER.NUM_WORKERS", workers), dataset=Noisy(1, 1))
    (batch,) = take(loader, 1)
    assert len(batch["x"].unique(dim=0)) == 6
    assert repr(get_random_state()) == repr(before) and torch.get_rng_state().equal(before["torch"])
    assert np.random.get_state()[1].tolist() == before["numpy"][1].tolist()


def test_counter_random_is_uniform_and_independent_of_the_batch():
    together = CounterRandom(3, range(10, 4010)).uniform(3)
    alone = CounterRandom(3, range(17, 40, 8))
    assert torch.cat([alone.uniform(1), alone.uniform(2)], 1).equal(together[7:30:8])
    assert together.min() >= 0 and together.max() < 1
    assert (together.histc(10, 0, 1) / 1200 - 1).abs().max() < 0.1
    neighbours = torch.cat(
        [together[1:], together[:-1], CounterRandom(4, range(11, 4010)).uniform(1)], 1
    )
    assert (neighbours.T.corrcoef() - torch.eye(7)).abs().max() < 0.06


def test_a_tensor_dataset_gives_the_same_batches_fetched_whole_or_one_by_one():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return [2 * tensor for tensor in super().__getitem__(index)]

    tensors = torch.randn(10, 2), torch.arange(10)
    whole = build_train_loader(config(), dataset=TensorDataset(*tensors))
    single = build_train_loader(config(), dataset=Doubled(*tensors))
    assert whole.fetcher.batched
    torch.testing.assert_close(
        [[2 * t for t in batch] for batch in take(whole, 4)], take(single, 4)
    )


def test_the_given_collate_beats_the_models_which_beats_the_data_sets():
    class Data(list):
        collate_fn = staticmethod(lambda samples: "data")

    class Model:
        def collate_fn(self, samples):
            return "model"

    def first(model, **options):
        loader = build_train_loader(config(), dataset=Data([1]), **options)
        use_model_collate(loader, model)
        return take(loader, 1)[0]

    assert [first(None), first(Model()), first(Model(), collate_fn=len)] == ["data", "model", 6]


def shards(size):
    loader = build_test_loader(config("TEST.IMS_PER_BATCH", 4), dataset=list(range(size)))
    return list(InferenceSampler(size)), [batch.tolist() for batch in loader]


def all_shards():
    return {size: comm.all_gather(shards(size)) for size in (1, 2, 7, 25)}


def test_evaluation_counts_each_sample_once_in_the_same_batches_on_any_ranks(run_ranks):
    for size, by_rank in run_ranks(all_shards, 3)[0].items():
        assert [index for indices, _ in by_rank for index in indices] == list(range(size))
        assert [batch for _, batches in by_rank for batch in batches] == shards(size)[1]


def test_an_iterable_data_set_resumes_through_its_own_state():
    class Numbers(IterableDataset):
        at = 0

        def __iter__(self):
            for self.at in itertools.count(self.at + 1):  # noqa: B020
                yield self.at

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    first, second = (build_train_loader(config(), dataset=Numbers(), mapper=float) for _ in "ab")
    take(first, 2)
    second.load_state_dict(first.state_dict())
    assert take(second, 1)[0].tolist() == [13, 14, 15, 16, 17, 18]


def test_a_list_is_held_compactly_and_handed_out_as_copies():
    rows = torch.arange(100_000.0).view(1000, 100)
    dataset = DatasetFromList([{"row": row, "tags": []} for row in rows])
    dataset[-1]["tags"].append("changed")
    assert dataset[999]["tags"] == [] and dataset[999]["row"].equal(rows[999])
    assert dataset[0]["row"].untyped_storage().nbytes() == 400
    assert len(list(dataset)) == 1000


def test_several_training_sets_are_joined():
    loader = build_train_loader(config("DATASETS.TRAIN", "[clean, two_samples]"))
    indices = torch.cat([batch["index"] for batch in take(loader, 5)])[:27].tolist()
    assert Counter(indices) == Counter([*range(25), 0, 1])


def test_catalogs_refuse_a_second_meaning():
    with pytest.raises(InputError, match="already registered"):
        DatasetCatalog.register("noisy", list)
    with pytest.raises(KeyError, match="Did you mean noisy"):
        DatasetCatalog.get("noise")
    metadata = MetadataCatalog.get("clean").set(evaluator_type="SquaredError")
    with pytest.raises(InputError, match="already has evaluator_type"):
        metadata.evaluator_type = "Other"
    assert not hasattr(metadata, "classes") and metadata.get("classes", 3) == 3


@pytest.mark.cuda
def test_batches_prefetched_on_a_side_stream_are_the_cpus():
    on_cpu, on_gpu = (build_train_loader(config(), dataset=Noisy(10, 1)) for _ in "ab")
    on_gpu.device = torch.device("cuda")
    torch.testing.assert_close(take(on_gpu, 9), take(on_cpu, 9), check_device=False)
    assert on_gpu.state_dict() == on_cpu.state_dict()


def test_bad_input_in_a_worker_arrives_without_its_traceback():
    def refuse(sample):
        raise InputError("a.jpg cannot be read.")

    loader = build_train_loader(config("DATALOADER.NUM_WORKERS", 1), dataset=[0], mapper=refuse)
    with pytest.raises(InputError, match=r"^a\.jpg cannot be read\.\n.while loading sample 0.$"):
        take(loader, 1)


@pytest.mark.parametrize("splits", [False, True])
def test_a_data_set_with_state_gets_workers_only_if_it_splits_itself(splits):
    class Counting(torch.utils.data.IterableDataset):
        def __iter__(self):
            worker = torch.utils.data.get_worker_info()
            share = range(worker.id, 8, worker.num_workers) if worker and splits else range(8)
            return (number + torch.rand(()) / 2 for number in share)

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    cfg = get_cfg()
    cfg.merge_from_list(["DATALOADER.NUM_WORKERS", 2, "SOLVER.IMS_PER_BATCH", 2])
    loader = build_train_loader(cfg, dataset=Counting())
    assert sorted(torch.cat(list(loader)).long().tolist()) == list(range(8))
    assert loader.num_workers == 2 * splits
