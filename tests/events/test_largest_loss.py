"""`total_loss_max`, and losses that are not finite."""

import json
import math
import random
import statistics

import pytest
import torch

from engine import TrainerBase, hooks
from engine.events import EventStorage, JSONWriter


class Scripted(TrainerBase):
    def __init__(self, losses, path, period):
        super().__init__()
        self.losses = losses
        self.register_hooks([hooks.PeriodicWriter([JSONWriter(path)], period)])

    def run_step(self):
        self.storage.losses.add(self.iter, {"loss": self.losses[self.iter]}, 0.0)


def lines(path):
    records = (json.loads(line, parse_constant=pytest.fail) for line in path.open())
    return {record["iteration"]: record for record in records}


@pytest.mark.parametrize("period", [5, 50, 1500])
def test_no_loss_falls_between_windows_and_a_resume_writes_the_same_lines(tmp_path, period):
    length, stop = 3 * max(period, 20), 2 * period - 2
    losses = torch.tensor([random.Random(i).random() for i in range(length)])
    losses[period] = 1e4  # the first of its period
    Scripted(losses, tmp_path / "unbroken.json", period).train(0, length)
    unbroken = lines(tmp_path / "unbroken.json")
    for end, record in unbroken.items():
        assert record["total_loss_max"] == losses[: end + 1][-max(period, 20) :].max()
    assert unbroken[2 * period - 1]["total_loss_max"] == 1e4

    first, second = (Scripted(losses, tmp_path / "resumed.json", period) for _ in range(2))
    first.train(0, stop)
    second.load_state_dict(first.state_dict())
    second.train(stop, length)
    assert {at: lines(tmp_path / "resumed.json")[at] for at in unbroken} == unbroken


def test_skipped_steps_that_are_not_finite_are_left_out_of_every_statistic(tmp_path):
    losses = [3.0, math.nan, 1.0, math.inf, 8.0, -math.inf, math.nan, math.nan, 2.0]
    writer = JSONWriter(tmp_path / "m.json")
    with EventStorage() as storage:
        storage.losses.requires_finite = False
        for loss in losses:
            terms = {"loss_a": torch.tensor(loss), "loss_b": torch.tensor(0.0)}
            storage.losses.add(storage.iter, terms, 0.0)
            storage.put_scalar("accuracy", loss)
            writer.write()
            storage.step()
    written, finite = lines(tmp_path / "m.json"), [3, 1, 8, 2]
    assert [at for at, record in written.items() if "total_loss" in record] == [0, 2, 4, 8]
    medians = {written[8][name] for name in ("total_loss", "loss_a", "accuracy")}
    assert medians == {statistics.median(finite)} and written[8]["total_loss_max"] == 8
    assert storage.history("total_loss").global_avg() == statistics.mean(finite)


def test_without_skipping_a_hook_can_read_a_nan():
    storage = EventStorage()
    storage.losses.add(0, {"loss": torch.tensor(math.nan)})
    assert math.isnan(storage.history("total_loss").latest())
