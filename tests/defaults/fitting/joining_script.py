"""Calls `fit` twice with the option `argv[2:]`, and saves what this process then has."""

import os
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

from engine import fit

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
loader = DataLoader(TensorDataset(torch.randn(24, 4), torch.randn(24, 1)), 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    results = fit(
        model,
        loader,
        optimizer,
        epochs=1,
        loss_fn=torch.nn.MSELoss(),
        val=loader,
        output_dir=f"{sys.argv[1]}/run",
        options={"MODEL.DEVICE": "cpu", sys.argv[2]: sys.argv[3]},
    )
torch.save((model.state_dict(), results), f"{sys.argv[1]}/{os.getpid()}.pt")
