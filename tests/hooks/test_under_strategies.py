"""Under every strategy, the hooks record what they do in one process, and resume exactly."""

import pytest
import torch
from torch import nn

from engine import DefaultTrainer, HookBase
from engine.config import get_cfg
from engine.data import DatasetCatalog
from engine.hooks import EMA, EarlyStopping, GradNorm, ReduceLROnPlateau, ValidationLoss


class Crash(Exception):
    pass


class CrashAt(HookBase):
    def __init__(self, iteration):
        self.iteration = iteration

    def before_step(self):
        if self.trainer.iter == self.iteration:
            self.trainer.checkpointer.wait()
            raise Crash


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(5, 5), nn.Tanh()) for _ in range(4))

    def pipeline_layers(self):
        return list(self.blocks)

    def pipeline_loss(self, output, target):
        return {"loss_fit": (output - target).square().mean()}

    def forward(self, batch):
        output = batch[0]
        for block in self.blocks:
            output = block(output)
        return self.pipeline_loss(output, batch[1]) if self.training else output


def pairs(size):
    inputs = torch.randn(size, 5, generator=torch.Generator().manual_seed(size))
    return torch.utils.data.TensorDataset(inputs, inputs.sin())


class Trainer(DefaultTrainer):
    @classmethod
    def build_model(cls, cfg):
        torch.manual_seed(0)
        return Chain()

    def build_writers(self):
        return []


def train(folder, strategy, crash_at=None):
    """The hooks' metrics at the end of a run, which resumes if it can."""
    if "pairs" not in DatasetCatalog:
        DatasetCatalog.register("pairs", lambda: pairs(64))
    cfg = get_cfg()
    settings = {
        "OUTPUT_DIR": str(folder),
        "SEED": 1,
        "MODEL.DEVICE": "cpu",
        "PARALLEL.STRATEGY": strategy,
        "DATASETS.TRAIN": ["pairs"],
        "SOLVER.IMS_PER_BATCH": 16,
        "SOLVER.BASE_LR": 0.5,
        "SOLVER.WARMUP_ITERS": 0,
        "SOLVER.CHECKPOINT_PERIOD": 4,
    }
    cfg.merge_from_list([word for pair in settings.items() for word in pair])
    trainer = Trainer(cfg)
    metric = "validation/total_loss"
    trainer.register_hooks(
        [
            ValidationLoss(pairs(19), 2),
            EMA(0.5),
            GradNorm(3, period=2),
            ReduceLROnPlateau(metric, 2, factor=0.5, min_delta=10),
            EarlyStopping(metric, 4, min_delta=10),
            CrashAt(crash_at),
        ]
    )
    trainer.resume_or_load()
    try:
        trainer.train()
    except Crash:
        return None
    names = ("validation/", "grad_norm/", "lr")
    histories = trainer.storage.histories().items()
    return {name: history.values() for name, history in histories if name.startswith(names)}


def unbroken_and_resumed(folder, strategy):
    train(folder / "resumed", strategy, crash_at=5)
    return train(folder / "unbroken", strategy), train(folder / "resumed", strategy)


def average(folder):
    checkpoint = torch.load(folder / "model_final.pth", weights_only=True)
    return checkpoint["trainer"]["hooks"]["EMA"]["average"]


@pytest.fixture(scope="module")
def alone(run_ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return run_ranks(train, 1, folder, "auto")[0], average(folder)


@pytest.mark.parametrize("strategy", ["ddp", "zero", "fsdp", "pipeline"])
def test_two_ranks_agree_with_one_process_and_resume_exactly(run_ranks, tmp_path, alone, strategy):
    expected, expected_average = alone
    assert expected["lr"][-1] == (0.125, 10)
    for unbroken, resumed in run_ranks(unbroken_and_resumed, 2, tmp_path, strategy):
        assert resumed == unbroken
        torch.testing.assert_close(unbroken, expected, rtol=1e-4, atol=1e-6)
    averages = average(tmp_path / "unbroken"), average(tmp_path / "resumed")
    torch.testing.assert_close(averages[0], expected_average)
    torch.testing.assert_close(*averages, rtol=0, atol=0)
