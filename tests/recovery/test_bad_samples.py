"""Training samples that fail to load are replaced, counted over all ranks, and recorded."""

import errno
import json
import random
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils import data
from torch.utils.data import DataLoader

from engine import DefaultTrainer, SimpleTrainer, comm, fit
from engine.checkpoint import DetectionCheckpointer
from engine.config import get_cfg
from engine.data import AspectRatioSampler, TrainingSampler, build_test_loader, build_train_loader
from engine.data.dealing import share_of
from engine.hooks import PeriodicCheckpointer, PreciseBN
from engine.parallel import unwrap_model
from engine.recovery import Recovery
from engine.utils import InputError, seed_all_rng
from engine.utils.errors import OutageError
from tests.runs import assert_same_bits, fault

SIZE, BAD = 24, (3, 4, 17)


class Samples(data.Dataset):
    """A sample is its index and its augmentation. A bad one fails between its draws."""

    def __init__(self, bad=BAD, error=None):
        self.bad, self.error = bad, error

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        first = torch.rand(()).item()
        if index in self.bad:
            raise self.error or ValueError(f"{object()} is truncated")
        return torch.tensor([index, first, random.random(), np.random.rand()], dtype=torch.float32)


class Batches(Samples):
    def fetch_batch(self, indices, random):
        if set(indices.tolist()) & set(self.bad):
            raise ValueError("one is truncated")
        return torch.cat([indices[:, None], random.uniform(3)], 1)


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.seen = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)), []

    def forward(self, batch):
        self.seen.append(batch)
        return self.layers(batch).square().mean()


def own_loader(dataset, workers=0, **arguments):
    cfg = get_cfg()
    cfg.merge_from_list(["SOLVER.IMS_PER_BATCH", 4, "DATALOADER.NUM_WORKERS", workers, "SEED", 1])
    cfg.MODEL.DEVICE = "cpu"
    return build_train_loader(cfg, dataset=dataset, **arguments)


def mapped(bad, workers, **arguments):
    return own_loader(list(range(SIZE)), workers, mapper=Samples(bad).__getitem__, **arguments)


LOADERS = {
    "own": lambda bad, workers: own_loader(Samples(bad), workers),
    "fetch_batch": lambda bad, workers: own_loader(Batches(bad), workers),
    "mapper": mapped,
    "mapper and sampler": lambda bad, workers: mapped(bad, workers, sampler=range(SIZE)),
    "torch": lambda bad, workers: DataLoader(Samples(bad), 4, True, num_workers=workers),
    "dealt": lambda bad, workers: share_of(
        DataLoader(data.Subset(Samples(bad), range(SIZE)), 2, True, num_workers=workers)
    ),
    "own batch sampler": lambda bad, workers: DataLoader(
        Samples(bad), batch_sampler=list(np.arange(SIZE).reshape(4, -1).T), num_workers=workers
    ),
}


def build(make_loader, limit=3, folder="", kind=SimpleTrainer, **options):
    seed_all_rng(0)
    model, recovery = Recorder(), Recovery(folder, bad_samples=limit)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    trainer = kind(model, make_loader(), optimizer, recovery=recovery, **options)
    if folder:
        checkpointer = DetectionCheckpointer(trainer.model, str(folder), trainer=trainer)
        trainer.register_hooks([PeriodicCheckpointer(checkpointer, 0)])
        checkpointer.resume_or_load("")
    return trainer


def train(trainer, steps=12):
    """Returns this rank's samples, and the incidents."""
    trainer.train(trainer.finished_iter + 1, steps)
    return torch.cat(unwrap_model(trainer.model).seen), trainer._recovery.incidents.records


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", LOADERS)
def test_only_the_bad_samples_change_and_each_is_one_incident(kind, workers, tmp_path):
    steps = 24 if kind == "dealt" else 12  # two epochs
    clean, none = train(build(lambda: LOADERS[kind]((), workers)), steps)
    seen, _ = train(build(lambda: LOADERS[kind](BAD, workers), folder=tmp_path), steps)
    is_bad = torch.isin(clean[:, 0], torch.tensor(BAD))
    assert not none and is_bad.sum() == 6 and not torch.isin(seen[:, 0], torch.tensor(BAD)).any()
    assert torch.equal(seen[~is_bad], clean[~is_bad]) and torch.equal(seen[:, 1:], clean[:, 1:])
    lines = [json.loads(line) for line in (tmp_path / "incidents.json").read_text().splitlines()]
    assert sorted(line["sample"] for line in lines) == list(BAD)
    for line in lines:  # earlier, only if it was tried in another's place; never when prefetched
        first_use = (clean[:, 0] == line["sample"]).nonzero()[0] * steps // len(clean)
        assert line["iteration"] <= first_use and is_bad.view(steps, -1)[line["iteration"]].any()
        assert line["kind"] == "bad_sample" and "truncated" in line["error"]
        assert "0x" not in line["message"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["own", "torch"])
def test_past_the_limit_the_run_is_saved_and_a_higher_one_resumes_exactly(kind, workers, tmp_path):
    def loader():
        return LOADERS[kind](BAD, workers)

    unbroken = build(loader)
    _, expected = train(unbroken)
    for limit, words in (0, "RECOVERY.BAD_SAMPLES 10 would"), (2, "than the 2 that RECOVERY"):
        with pytest.raises(ValueError) as caught:
            train(build(loader, limit, tmp_path))
        assert words in " ".join(caught.value.__notes__)
    resumed = build(loader, 3, tmp_path)
    assert resumed.finished_iter == expected[2]["iteration"] - 1
    assert train(resumed)[1] == expected
    weights = resumed.model.state_dict(), unbroken.model.state_dict()
    torch.testing.assert_close(*weights, rtol=0, atol=0)


class OwnStep(SimpleTrainer):
    def run_step(self):
        self.model(next(self._data_loader_iter)).backward()


def on_ranks(folder):
    results = {
        "own": train(build(lambda: own_loader(Samples()))),
        "own step": train(build(lambda: own_loader(Samples()), kind=OwnStep)),
    }
    steps = 2 // comm.get_world_size()
    results["dealt"] = train(build(lambda: LOADERS["dealt"](BAD, 0), accumulate_steps=steps))

    def in_order():  # on 2 ranks, each meets one of them in iteration 2
        return own_loader(Samples((8, 11)), sampler=TrainingSampler(SIZE, False, seed=0))

    with pytest.raises((ValueError, SystemExit)) as caught:
        train(build(in_order, 1, folder))
    resumed = build(in_order, 2, folder)
    return results, caught.type.__name__, resumed.finished_iter, train(resumed)[1]


def test_two_ranks_take_the_decisions_of_one(run_ranks, tmp_path):
    alone, _, _, after_limit = on_ranks(str(tmp_path / "1"))
    first, second = run_ranks(on_ranks, 2, str(tmp_path / "2"))
    for kind, (seen, incidents) in alone.items():
        assert first[0][kind][1] == second[0][kind][1] == incidents and len(incidents) == 3
        both = torch.cat([first[0][kind][0].view(12, 2, 4), second[0][kind][0].view(12, 2, 4)], 1)
        assert list(map(sorted, both.tolist())) == list(map(sorted, seen.view(12, 4, 4).tolist()))
    assert first[1:] == ("OtherRankFailed", 1, after_limit)
    assert second[1:] == ("ValueError", 1, after_limit)


@pytest.mark.slow
def test_a_job_that_is_stopped_by_the_limit_and_killed_ends_like_an_unbroken_one(run, tmp_path):
    words = ("--resume", "DATASETS.TRAIN", "corrupt", "DATALOADER.NUM_WORKERS", 1)
    limit = "RECOVERY.BAD_SAMPLES"
    unbroken = type(run)(tmp_path / "unbroken").train(*words, limit, 5, ranks=2)
    assert unbroken.output.count("failed to load") == 5
    assert limit in run.train(*words, ranks=2, expect=2).output
    assert "than the 4 that" in run.train(*words, limit, 4, ranks=2, expect=2).output
    run.train(*words, limit, 5, *fault("SIGKILL", 17), ranks=2, expect=1)
    assert_same_bits(run.train(*words, limit, 5, ranks=2), unbroken)
    incidents = [(each.folder / "incidents.json").read_text() for each in (run, unbroken)]
    assert incidents[0] == incidents[1]


def test_a_sample_that_loads_at_the_second_try_is_kept():
    flaky = Samples(type("Once", (list,), {"__contains__": lambda own, _: own and own.pop()})([1]))
    seen, incidents = train(build(lambda: own_loader(flaky)))
    assert torch.equal(seen, train(build(lambda: own_loader(Samples(()))))[0]) and not incidents


def test_each_shard_has_its_own_bad_samples(run_ranks):
    def on_shards():
        shard = Samples([3])
        shard.is_shard = True
        return train(build(lambda: own_loader(shard)))[1]

    incidents, _ = run_ranks(on_shards, 2)
    assert [(line["shard"], line["sample"]) for line in incidents] == [(0, 3), (1, 3)]


def test_a_substitute_does_not_depend_on_which_other_samples_are_bad():
    few, _ = train(build(lambda: own_loader(Samples([3]))), 60)
    many, _ = train(build(lambda: own_loader(Samples(range(12))), limit=12), 60)
    assert torch.equal(few[few[:, 0] >= 12], many[few[:, 0] >= 12]) and many[:, 0].min() == 12


@pytest.mark.parametrize(
    "sampler",
    [
        data.SubsetRandomSampler(range(8)),
        data.WeightedRandomSampler([1] * 8 + [0] * 16, 48),
        type("Custom", (list,), {})(range(8)),
    ],
)
def test_a_sample_that_the_sampler_holds_out_is_no_substitute(sampler):
    seen, incidents = train(build(lambda: DataLoader(Samples(), 4, sampler=sampler)))
    assert seen[:, 0].max() < 8 and {line["sample"] for line in incidents} == {3, 4}


def test_a_substitute_has_the_orientation_of_its_batch():
    sampler = AspectRatioSampler(TrainingSampler(SIZE, seed=0), torch.arange(SIZE) % 2 == 0, 4)
    seen, _ = train(build(lambda: own_loader(Samples(), sampler=sampler)), 30)
    assert all(len(set(batch)) == 1 for batch in (seen[:, 0] % 2).view(-1, 4).tolist())


def wrapped(cause):
    error = InputError("Cannot read the image.")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("unable to write to file </torch_1_2_3>: No space left on device"),
        wrapped(OSError(errno.EMFILE, "Too many open files")),
        wrapped(OutageError("Cannot reach s3://bucket/3.png")),
        OSError(errno.ESTALE, "Stale file handle"),
        ConnectionResetError(),
        ModuleNotFoundError("No module named 'cv2'"),
        KeyboardInterrupt(),
    ],
    ids=repr,
)
@pytest.mark.parametrize("limit", [0, 3])
def test_a_fault_of_the_system_is_no_bad_sample(error, limit):
    trainer = build(lambda: own_loader(Samples(error=error)), limit)
    with pytest.raises(type(error)) as caught:
        train(trainer)
    assert not trainer._recovery.incidents.records
    assert "RECOVERY" not in str(getattr(caught.value, "__notes__", ""))


def test_errors_that_no_substitute_cures_end_the_run():
    for limit in (0, 3):
        with pytest.raises(RuntimeError, match="stack expects") as caught:
            train(build(lambda: own_loader([torch.ones(size) for size in range(4)]), limit))
        assert "RECOVERY" not in str(caught.value.__notes__)
    with pytest.raises(ValueError) as caught:
        train(build(lambda: own_loader(Samples(range(SIZE))), limit=100))
    assert "None of the samples" in str(caught.value.__notes__)


def test_a_worker_reports_an_error_that_cannot_be_pickled():
    samples = Samples(error=ValueError(threading.Lock()))
    assert len(train(build(lambda: own_loader(samples, workers=1)))[1]) == 3


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(8, 4))


@pytest.mark.parametrize(
    "loader",
    [
        lambda: (torch.ones(4, 4) for _ in range(3)),
        lambda: DataLoader(Stream(), 4),
        lambda: DataLoader(Samples(), None),
        lambda: DataLoader(Samples(), 1, sampler=iter(range(8))),
    ],
)
def test_a_loader_that_cannot_replace_samples_is_refused(loader):
    with pytest.raises(InputError, match=r"RECOVERY\.BAD_SAMPLES cannot be used"):
        build(loader)


def test_precise_bn_counts_its_bad_samples_with_those_of_training():
    trainer = build(lambda: own_loader(Samples(())))
    trainer.register_hooks([PreciseBN(0, trainer.model, own_loader(Samples()), 12)])
    assert sorted(line["sample"] for line in train(trainer, 1)[1]) == list(BAD)


def test_in_evaluation_a_bad_sample_stays_an_error():
    cfg = get_cfg()
    cfg.merge_from_list(["RECOVERY.BAD_SAMPLES", 5, "MODEL.DEVICE", "cpu"])
    with pytest.raises(ValueError, match="truncated"):
        list(build_test_loader(cfg, dataset=Samples()))


def test_fit_replaces_them_in_the_batch_that_shapes_a_lazy_model_too(tmp_path):
    model = Recorder()
    model.layers = nn.LazyLinear(1)
    options = {"RECOVERY.BAD_SAMPLES": 3, "MODEL.ACTIVATION_CHECKPOINTING": True}
    options |= {"MODEL.BLOCKS": ["layers"], "MODEL.DEVICE": "cpu"}
    optimizer, loader = torch.optim.SGD(model.parameters(), 0.001), DataLoader(Samples(), 4)
    fit(model, loader, optimizer, epochs=1, output_dir=tmp_path, options=options)
    assert len((tmp_path / "incidents.json").read_text().splitlines()) == 3


def test_a_truncated_image_of_a_class_folder_is_named_by_its_file(tmp_path):
    paths = [tmp_path / "images" / name / f"{i}.png" for name in ("cat", "dog") for i in range(4)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((16, 16), 50).save(path)
    paths[5].write_bytes(paths[5].read_bytes()[:100])
    cfg = get_cfg()
    cfg.merge_from_list(["DATASETS.TRAIN", [str(tmp_path / "images")], "MODEL.DEVICE", "cpu"])
    cfg.merge_from_list(["MODEL.META_ARCHITECTURE", "ImageClassifier", "SOLVER.IMS_PER_BATCH", 4])
    trainer = build(lambda: DefaultTrainer.build_train_loader(cfg))
    trainer.objective.loss = lambda batch: trainer.model(batch[0].flatten(1)[:, :4].float())
    (incident,) = train(trainer, 4)[1]
    assert (incident["sample"], incident["file"]) == (5, str(paths[5]))
