"""Ranks that get the same samples: four ranks in pairs must train and score as two ranks do."""

import torch

from engine import comm
from engine.evaluation import DatasetEvaluator
from engine.hooks import ValidationLoss
from engine.mesh import Mesh
from engine.parallel import build_strategy
from tests.parallel.training import MLP, QuietTrainer, build


class SampleCount(DatasetEvaluator):
    def reset(self):
        self.count = 0

    def process(self, inputs, outputs):
        self.count += len(outputs)

    def evaluate(self):
        return {"samples": {"count": sum(comm.all_gather(self.count))}}


def train_in_groups(folder, size):
    class Trainer(QuietTrainer):
        @classmethod
        def prepare_model(cls, cfg, training=False):
            strategy = build_strategy(cfg)
            strategy.mesh = Mesh(model_size=size)
            return strategy.prepare(cls.build_model(cfg))

        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            return SampleCount()

    trainer = build(folder, MLP, Trainer)
    trainer.register_hooks([ValidationLoss(trainer.cfg.DATASETS.TEST[0], 0, batch_size=5)])
    results = trainer.train()
    loss = trainer.storage.latest()["validation/total_loss"][0]
    return results, loss, trainer.data_loader.batch_size, trainer.model.state_dict()


def test_ranks_in_pairs_act_as_half_as_many(run_ranks, tmp_path):
    single = run_ranks(train_in_groups, 2, tmp_path / "single", 1)[0]
    paired = run_ranks(train_in_groups, 4, tmp_path / "paired", 2)
    results, loss, batch_size, weights = paired[0]
    assert (results, batch_size) == (single[0], single[2])
    torch.testing.assert_close(loss, single[1], rtol=1e-5, atol=0)
    torch.testing.assert_close(weights, single[3])
