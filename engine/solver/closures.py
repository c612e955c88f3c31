"""Optimizers that evaluate the loss several times in one update."""

from collections.abc import Callable

import torch

from engine import comm
from engine.parallel.objective import Losses


def step_with_closure(
    optimizer: torch.optim.Optimizer, losses: Losses, recompute: Callable[[], Losses]
) -> None:
    """Step L-BFGS, given the `losses` whose gradients are in place and a way to get new ones."""
    ready = [losses]

    def closure() -> float:
        current = ready.pop() if ready else recompute()
        # The line search branches on the loss, so every rank must see the same one.
        everywhere = comm.all_gather(sum(map(float, current.values())))
        return sum(everywhere) / len(everywhere)

    optimizer.step(closure)
