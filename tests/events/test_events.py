import io
import json
import logging
import sys

import pytest
import torch

from engine import TrainerBase, hooks
from engine.events import (
    CommonMetricPrinter,
    EventStorage,
    JSONWriter,
    TensorboardXWriter,
    get_event_storage,
    has_event_storage,
)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_smoothing_scopes_and_nesting():
    with EventStorage(10) as storage:
        for value in (100, 1, 2, 9):
            with storage.name_scope("a"):
                storage.put_scalar("noisy", torch.tensor(value))
            storage.put_scalars(exact=value, smoothing_hint=False)
            storage.step()
        with EventStorage() as inner:
            assert get_event_storage() is inner
        assert get_event_storage() is storage
    assert not has_event_storage()
    assert storage.latest_with_smoothing_hint(3) == {"a/noisy": (2, 13), "exact": (9, 13)}
    assert (storage.history("exact").avg(2), storage.history("exact").global_avg()) == (5.5, 28)
    with pytest.raises(KeyError, match="a/noisy"):
        storage.history("noisy")


class Chatty(TrainerBase):
    def run_step(self):
        self.storage.losses.add(self.iter, {"loss": torch.tensor(1.0 / (self.iter + 1))}, 0.0)


@pytest.mark.parametrize("length", [30_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_memory_stays_flat(tmp_path, length):
    blocks = {}

    def count(trainer):
        if trainer.iter in (4_999, length - 1):
            blocks[trainer.iter] = sys.getallocatedblocks()

    trainer = Chatty()
    writer = hooks.PeriodicWriter([JSONWriter(tmp_path / "m.json")])
    trainer.register_hooks([hooks.IterationTimer(), hooks.CallbackHook(after_step=count), writer])
    trainer.train(0, length)
    assert blocks[length - 1] - blocks[4_999] < 1_000


def test_json_has_each_iteration_once_and_the_final_evaluation_after_the_last(tmp_path):
    trainer = Chatty()
    writer = hooks.PeriodicWriter([JSONWriter(tmp_path / "m.json")])
    trainer.register_hooks([writer, hooks.EvalHook(30, lambda: {"task": {"score": trainer.iter}})])
    trainer.train(0, 50)
    found = records(tmp_path / "m.json")
    scores = [(record["iteration"], record.get("task/score")) for record in found]
    assert scores == [(19, None), (29, 29), (39, None), (49, None), (50, 50)]
    assert found[0]["loss"] == pytest.approx((1 / 10 + 1 / 11) / 2)


@pytest.mark.parametrize("tail", ["", '{"iteration": 3', "\0\0\0"])
def test_a_rewind_drops_what_will_come_again_and_what_a_kill_cut(tmp_path, tail):
    path = tmp_path / "m.json"
    path.write_text("".join(f'{{"iteration": {n}}}\r\n' for n in (9, 19, 29)) + tail)
    writer = JSONWriter(path)
    writer.rewind(20)
    with EventStorage(24) as storage:
        storage.put_scalar("old", 1, cur_iter=19)
        storage.put_scalar("new", 2)
        writer.write()
    assert records(path) == [{"iteration": 9}, {"iteration": 19}, {"iteration": 24, "new": 2}]


def test_tensorboard_reads_back_scalars_images_and_histograms(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    writer = TensorboardXWriter(tmp_path)
    with EventStorage(7) as storage:
        storage.put_scalar("loss", 0.5)
        storage.put_image("picture", torch.zeros(3, 4, 5, dtype=torch.uint8))
        storage.put_histogram("weights", torch.tensor([0, 1, 1, torch.nan]), bins=2)
        writer.write()
        writer.write()
    writer.close()
    events = reader.EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    assert [(each.step, each.value) for each in events.Scalars("loss")] == [(7, 0.5)]
    assert [(each.height, each.width) for each in events.Images("picture")] == [(4, 5)]
    assert [each.histogram_value.bucket for each in events.Histograms("weights")] == [[1, 2]]


@pytest.mark.parametrize("terminal", [False, True])
def test_a_terminal_gets_a_bar_and_anything_else_plain_lines(monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stdout", screen)
    monkeypatch.setattr(logging.getLogger("engine"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("engine"), "propagate", False)
    trainer = Chatty()
    trainer.register_hooks(
        [hooks.IterationTimer(), hooks.PeriodicWriter([CommonMetricPrinter(40)])]
    )
    trainer.train(0, 40)
    text = screen.getvalue()
    assert ("40/40" in text, "\r" in text) == (terminal, terminal)
    assert ("eta: 0:00:00  iter: 39  loss: 0.0328" in text) != terminal


def test_the_printer_logs_losses_and_marked_metrics_through_its_logger(caplog):
    printer = CommonMetricPrinter()
    assert printer.logger.name.startswith("engine.")
    printer.logger = logging.getLogger("project")
    with EventStorage(4) as storage, caplog.at_level(logging.INFO, "project"):
        storage.put_scalars(**{"[metric]recall": 0.25, "loss": 2, "[metric]loss_2": 3, "other": 1})
        printer.write()
    line = "iter: 4  loss: 2  [metric]loss_2: 3  [metric]recall: 0.25"
    assert caplog.record_tuples == [("project", logging.INFO, line)]


def test_a_writer_made_for_detectron2_reads_and_clears_images_and_histograms(tmp_path):
    tensorboard = pytest.importorskip("torch.utils.tensorboard")
    storage = EventStorage(7)
    for _ in range(2):
        storage.put_image("picture", torch.zeros(3, 4, 5))
        storage.put_histogram("weights", torch.arange(4), bins=2)
        [(name, image, iteration)], [histogram] = storage._vis_data, storage._histograms
        assert (name, image.shape, iteration) == ("picture", (3, 4, 5), 7)
        assert (histogram["tag"], histogram["global_step"]) == ("weights", 7)
        with tensorboard.SummaryWriter(tmp_path) as writer:
            writer.add_histogram_raw(**histogram)
        storage._vis_data, storage._histograms = [], []
        assert storage._vis_data == storage._histograms == []
    assert storage.images.maxlen == EventStorage().images.maxlen
