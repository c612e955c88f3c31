"""A resume with other classes is refused, and one with another size keeps its epochs."""

import signal

import pytest
import torch
from PIL import Image

from engine.checkpoint.archive import write_archive
from engine.data import DatasetCatalog
from tests.project import Noisy
from tests.runs import fault

TERMINATED = 128 + signal.SIGTERM


@pytest.fixture
def data():
    """`data(size, classes)`: the words that train on a data set with those, whatever it had."""

    def register(size, classes=("cat", "dog")):
        dataset = Noisy(size, 0.0)
        dataset.classes = classes
        DatasetCatalog["changing"] = lambda: dataset
        return "DATASETS.TRAIN", "changing", "SOLVER.IMS_PER_BATCH", 10

    yield register
    DatasetCatalog.remove("changing")


def forget_records(run):
    """Leave in the latest checkpoint only what version 0.1 recorded."""
    content = run.latest()
    del content["trainer"]["training_data"]
    del content["trainer"]["ranks"][0]["data"]["loader"]["epoch_size"]
    write_archive(content, str(run.folder / (run.folder / "last_checkpoint").read_text()))


def test_a_renamed_class_folder_is_refused_and_changes_nothing(run, tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / "images" / name / "0.png")
    words = ("--config-file", "quickstart/digits.yaml", "DATASETS.TRAIN", tmp_path / "images")
    words += ("DATASETS.TEST", "[]", "SOLVER.MAX_ITER", 1, "MODEL.DEVICE", "cpu")
    before = run.train(*words).contents()
    (tmp_path / "images" / "cat").rename(tmp_path / "images" / "kitten")
    run.train("--resume", *words, expect=2)
    assert "label 0 was 'cat' and is now 'dog'" in run.output
    assert before.items() <= run.contents().items()
    run.train(*words, "MODEL.WEIGHTS", run.folder / "model_final.pth")


def test_other_classes_of_a_users_data_are_refused_unless_none_were_recorded(run, data):
    run.train(*data(50), "SOLVER.MAX_ITER", 2)
    more = (*data(50, ("cat", "dog", "fox")), "SOLVER.MAX_ITER", 3)
    assert "label 2 was absent and is now 'fox'" in run.train("--resume", *more, expect=2).output
    forget_records(run)
    assert run.train("--resume", *more).checkpoint()["iteration"] == 2


@pytest.mark.parametrize(("size", "length"), [(20, 25 + 3), (200, 25 + 30)])
def test_another_size_keeps_the_epochs_that_are_left(run, data, size, length):
    words = ("SOLVER.MAX_EPOCHS", 4, "SOLVER.LR_SCHEDULER_NAME", "WarmupCosineLR", "LOG_PERIOD", 1)
    run.train(*data(100), *words, *fault("SIGTERM", 23), expect=TERMINATED)  # after 2.5 epochs
    run.train("--resume", *data(size), *words, *fault("SIGTERM", 25), expect=TERMINATED)
    assert f"has {size} samples, and had 100. An epoch now takes {size // 10} it" in run.output
    assert f"from epoch 2.5, and its 4 epochs end after iteration {length - 1}" in run.output
    assert "samples, and had" not in run.train("--resume", *data(size), *words).output

    final = run.checkpoint()
    assert (final["iteration"], final["trainer"]["finished_epochs"]) == (length - 1, 4)
    rates = {record["iteration"]: record.get("lr") for record in run.metrics()}
    cosine = 0.05 * (1 + torch.tensor(torch.pi * 26 / length).cos().item()) / 2
    assert run.metrics()[-2]["eta_seconds"] == 0 < run.metrics()[-3]["eta_seconds"]
    assert rates[26] == pytest.approx(cosine, rel=1e-4)


def test_another_size_leaves_a_length_in_iterations_as_it_is(run, data):
    run.train(*data(100), *fault("SIGTERM", 23), expect=TERMINATED)
    assert "keeps its SOLVER.MAX_ITER" in run.train("--resume", *data(20)).output
    assert run.checkpoint()["iteration"] == 39


def test_an_older_checkpoint_does_not_count_as_done_on_less_data(run, data):
    run.train(*data(100), "SOLVER.MAX_EPOCHS", 4, *fault("SIGTERM", 18), expect=TERMINATED)
    forget_records(run)
    run.train("--resume", *data(20), "SOLVER.MAX_EPOCHS", 4)
    assert run.checkpoint()["iteration"] == 19 + 2 * 2
