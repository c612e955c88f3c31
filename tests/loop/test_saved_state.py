"""What a trainer's subclass adds to `state_dict` is saved, and comes back to the same rank."""

import pytest
import torch

from engine import SimpleTrainer, comm
from engine.checkpoint import DetectionCheckpointer
from engine.hooks import PeriodicCheckpointer
from tests.trainers import toy_trainer


class Counting(SimpleTrainer):
    def __init__(self, *args, **kwargs):
        self.epoch = 0  # subclasses may set attributes before they call __init__
        super().__init__(*args, **kwargs)
        self.total = torch.zeros(())

    def run_step(self):
        super().run_step()
        self.total += comm.get_rank() + 1

    def state_dict(self):
        return super().state_dict() | {"total": self.total}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        self.total = state_dict["total"]


class Nesting(Counting):
    def state_dict(self):
        return {"base": SimpleTrainer.state_dict(self), "total": self.total}

    def load_state_dict(self, state_dict):
        SimpleTrainer.load_state_dict(self, state_dict["base"])
        self.total = state_dict["total"]


def train_in_two_launches(folder):
    outcomes = []
    for kind in (Counting, Nesting):
        for max_iter in (3, 5):
            trainer = toy_trainer(kind=kind)
            saver = DetectionCheckpointer(trainer.model, folder / kind.__name__, trainer=trainer)
            trainer.register_hooks([PeriodicCheckpointer(saver, 2)])
            saver.resume_or_load("")
            trainer.train(trainer.finished_iter + 1, max_iter)
        outcomes.append((trainer.start_iter, trainer.total.item()))
    return outcomes


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_subclasss_state_resumes_on_each_rank(run_ranks, tmp_path, ranks):
    outcomes = run_ranks(train_in_two_launches, ranks, tmp_path)
    assert outcomes == [[(3, 5 * (rank + 1))] * 2 for rank in range(ranks)]
    saved = torch.load(tmp_path / "Nesting" / "model_final.pth", weights_only=True)["trainer"]
    assert saved["base"]["exact"] and len(saved["base"]["ranks"]) == ranks
