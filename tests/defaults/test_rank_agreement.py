"""Ranks that differ in config, data or model are refused by name, before any step."""

import pytest
import torch

from engine import DefaultTrainer, comm, default_argument_parser, default_setup, load_config
from engine.config import define_key
from engine.data import DatasetCatalog, MetadataCatalog
from engine.utils import InputError
from tests.project import Noisy
from tests.runs import PROJECT


def config(*words):
    words = [*PROJECT, "OUTPUT_DIR", "", *map(str, words)]
    return load_config(default_argument_parser().parse_args(words))


def register(name, size, classes=("cat", "dog"), **attributes):
    dataset = Noisy(size, 0.0)
    vars(dataset).update(attributes, classes=classes)
    DatasetCatalog.register(name, lambda: dataset)
    MetadataCatalog.get(name).evaluator_type = "SquaredError"
    return dataset


def refusals(folder):
    rank = comm.get_rank()

    class Wider(DefaultTrainer):
        @classmethod
        def build_model(cls, cfg):
            model = super().build_model(cfg)
            model.extra = torch.nn.Parameter(torch.ones(1 + rank))
            return model

    def own(*values):
        return values[rank]

    def refusal(*words, build=DefaultTrainer):
        try:
            build(config(*words))
        except InputError as error:
            return [" ".join(line.split()) for line in str(error).splitlines()]

    register("sizes", own(30, 31))
    register("classes", 30, own(["cat", "dog"], ["dog", "kitten"]))
    register(own("/here/data", "/there/data"), 30)
    define_key("MY.SOCKET", 0, "Belongs to one machine.", per_machine=True)
    return {
        "rate": refusal("SOLVER.BASE_LR", own(0.1, 0.2)),
        "seed": refusal("SEED", own(-1, 5), build=lambda cfg: default_setup(cfg, None)),
        "network": refusal("MODEL.ARGS.name", own("timm/resnet18", "timm/resnet50")),
        "names": refusal("DATASETS.TRAIN", own("noisy", "clean")),
        "sizes": refusal("DATASETS.TRAIN", "sizes"),
        "test sizes": refusal("DATASETS.TEST", "sizes"),
        "classes": refusal("DATASETS.TRAIN", "classes"),
        "shapes": refusal(build=Wider),
        "allowed": refusal(
            *("OUTPUT_DIR", f"{folder}/{rank}", "DATASETS.TRAIN", own("/here/data", "/there/data")),
            *("DATALOADER.NUM_WORKERS", rank, "MY.SOCKET", rank, "MODEL.ARGS.LOCAL_RANK", rank),
            *("MODEL.ARGS.cache", own("~/cache", "/scratch"), "WATCHDOG.TIMEOUT", 100 + rank),
        ),
    }


def test_each_difference_is_refused_by_name_but_not_those_of_one_machine(run_ranks, tmp_path):
    first, second = run_ranks(refusals, 2, tmp_path)
    assert first == second
    assert first["allowed"] is None
    for case, row in {
        "rate": "SOLVER.BASE_LR 0.1 0.2",
        "seed": "SEED -1 5",
        "network": "MODEL.ARGS.name timm/resnet18 timm/resnet50",
        "names": "DATASETS.TRAIN noisy clean",
        "sizes": "DATASETS.TRAIN: samples 30 31",
        "test sizes": "DATASETS.TEST[0]: samples 30 31",
        "classes": "DATASETS.TRAIN: classes.1 dog kitten",
        "shapes": "extra (1,) (2,)",
    }.items():
        assert row in first[case]


def train_on_shards():
    name, seen = f"shard {comm.get_rank()}", []
    register(name, 6 + 2 * comm.get_rank(), is_shard=True)
    words = ("DATASETS.TRAIN", [name], "DATASETS.TEST", [name], "SOLVER.IMS_PER_BATCH", 4)
    trainer = DefaultTrainer(config(*words, "SOLVER.MAX_EPOCHS", 1))
    trainer.model.register_forward_pre_hook(lambda _, args: seen.extend(args[0]["index"].tolist()))
    results = trainer.train()
    return trainer.max_iter, set(seen[:8]), results["fit"]["samples"]


def test_shards_may_differ_and_an_epoch_and_an_evaluation_cover_all_of_each(run_ranks):
    assert run_ranks(train_on_shards, 2) == [(4, {*range(6)}, 14), (4, {*range(8)}, 14)]


def test_a_shard_cannot_be_joined_with_a_whole_data_set():
    register("one shard", 5, is_shard=True)
    with pytest.raises(InputError, match="Only some of the data sets are shards"):
        DefaultTrainer(config("DATASETS.TRAIN", ["one shard", "noisy"]))
    DatasetCatalog.remove("one shard")
