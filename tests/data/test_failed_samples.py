"""A failure to load names the sample, its file, and the cure for an exhausted resource."""

import os
import re
import subprocess
import traceback

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from engine.config import get_cfg
from engine.data import build_train_loader
from tests.runs import Job
from tests.trainers import toy_trainer


class Files(torch.utils.data.Dataset):
    """Its error names no file, like Pillow's for a truncated image."""

    def __init__(self, folder):
        self.paths = [folder / f"{index}.txt" for index in range(12)]
        for index, path in enumerate(self.paths):
            path.write_text("" if index == 7 else "1")

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return parse(self.paths[index])


def parse(path):
    return torch.full([3], float(path.read_text())), torch.ones(1)


def own_loader(workers, **arguments):
    cfg = get_cfg()
    cfg.merge_from_list(["SOLVER.IMS_PER_BATCH", 4, "DATALOADER.NUM_WORKERS", workers])
    cfg.MODEL.DEVICE = "cpu"
    return build_train_loader(cfg, **arguments)


LOADERS = {
    "own": lambda data, workers: own_loader(workers, dataset=data),
    "mapped": lambda data, workers: own_loader(
        workers,
        dataset=[{"file_name": path} for path in data.paths],
        mapper=lambda record: parse(record["file_name"]),
    ),
    "torch": lambda data, workers: DataLoader(data, 4, num_workers=workers),
    "joined": lambda data, workers: DataLoader(
        ConcatDataset([Subset(data, [0, 1]), Subset(data, range(2, 12))]), 4, num_workers=workers
    ),
}


def error_of(loader):
    trainer = toy_trainer()
    trainer.data_loader = loader
    with pytest.raises(Exception) as caught:
        trainer.train(0, 3)
    return caught.type, "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", LOADERS)
def test_the_sample_is_named_by_its_index_and_file(tmp_path, kind, workers):
    error, text = error_of(LOADERS[kind](Files(tmp_path), workers))
    assert error is ValueError
    assert re.findall(r"\(while loading .*", text) == [
        f"(while loading sample 7, from {tmp_path / '7.txt'})"
    ]


def test_a_batch_that_cannot_be_collated_names_its_samples():
    _, text = error_of(own_loader(0, dataset=[torch.ones(size) for size in range(4)]))
    assert sorted(re.search(r"batch of samples (.*)\)", text)[1].split(", ")) == [*"0123"]


def test_a_batch_that_cannot_be_sent_from_a_worker_is_an_error_and_no_hang():
    _, text = error_of(DataLoader(range(4), 2, num_workers=1, collate_fn=lambda _: lambda: 0))
    assert "pickle" in text


EXHAUSTING = """
import resource, sys, torch
from torch.utils.data import DataLoader
from tests.trainers import toy_trainer

def train(sample):
    trainer = toy_trainer()
    trainer.data_loader = DataLoader([0] * 8, 4, num_workers=1, collate_fn=lambda _: sample())
    try:
        trainer.train(0, 1)
    except Exception as error:
        print(*error.__notes__)

train(lambda: torch.zeros(2**20))
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
train(lambda: [torch.zeros(1) for _ in range(100)])
"""


@pytest.mark.slow
def test_a_small_shared_memory_and_a_low_limit_on_open_files_get_their_cures():
    if os.geteuid() or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs root and mount namespaces")
    mount = 'mount -t tmpfs -o size=1m small /dev/shm && exec "$@"'
    with Job(["-c", EXHAUSTING], under=["unshare", "--mount", "sh", "-c", mount, "sh"]) as job:
        output = job.finish()
    assert "/dev/shm, which holds only 1 MiB. Enlarge it (in Docker, with --shm-size" in output
    assert "may open only 64 files" in output and "ulimit -n" in output
