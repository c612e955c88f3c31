"""Replacing a sample does not wait for the GPU, and the copy of the next batch is no incident."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from engine import SimpleTrainer, hooks
from engine.config import get_cfg
from engine.data import TrainingSampler, build_train_loader
from engine.recovery import Recovery

pytestmark = pytest.mark.cuda


class Samples(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return torch.full([3], 1 / (index - 13)), torch.ones(1)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", ["own", "torch"])
def test_a_sample_is_replaced_in_its_own_step_without_a_wait(kind, workers):
    cfg = get_cfg()
    cfg.merge_from_list(["SOLVER.IMS_PER_BATCH", 4, "DATALOADER.NUM_WORKERS", workers])
    cfg.MODEL.DEVICE = "cuda"
    loader = DataLoader(Samples(), 4, num_workers=workers, pin_memory=True)
    if kind == "own":
        loader = build_train_loader(cfg, dataset=Samples(), sampler=TrainingSampler(40, False, 0))
    model, recovery = nn.Linear(3, 1).cuda(), Recovery(bad_samples=1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = SimpleTrainer(model, loader, optimizer, loss_fn=F.mse_loss, recovery=recovery)

    def forbid_waits(trainer):
        torch.cuda.set_sync_debug_mode("error" if 1 <= trainer.iter < 6 else "default")

    trainer.register_hooks([hooks.CallbackHook(before_step=forbid_waits)])
    try:
        trainer.train(0, 7)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [(each["iteration"], each["sample"]) for each in recovery.incidents.records] == [(3, 13)]
