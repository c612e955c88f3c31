"""Small trainers that several test files use."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from engine import DefaultTrainer, SimpleTrainer, default_setup, load_config


def toy(seed=0):
    """Returns a seeded model, a data set of 12 samples and an optimizer."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.0), nn.Tanh(), nn.Linear(8, 1))
    data = TensorDataset(torch.randn(12, 3), torch.randn(12, 1))
    return model, data, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def toy_trainer(*extra_hooks, kind=SimpleTrainer, **options):
    """Returns a trainer of `toy()`, with 3 iterations in an epoch."""
    model, data, optimizer = toy()
    trainer = kind(model, DataLoader(data, 4), optimizer, loss_fn=F.mse_loss, **options)
    trainer.register_hooks(extra_hooks)
    return trainer


def trainer_with(args, *hooks, trainer_class=DefaultTrainer):
    """Returns the trainer that tools/train_net.py would build, with `hooks` added."""
    cfg = load_config(args)
    default_setup(cfg, args)
    trainer = trainer_class(cfg)
    trainer.register_hooks(hooks)
    trainer.resume_or_load(args.resume)
    return trainer
