"""What subclasses that were written for Detectron2's `DefaultTrainer` expect of it."""

from typing import Any

import torch

from engine.loop.inner_trainer import view_as
from engine.loop.state import StepResult
from engine.train_loop import AMPTrainer, SimpleTrainer, TrainerBase


class OuterTrainer(SimpleTrainer):
    """A `SimpleTrainer` that may instead leave its steps to one that is assigned to `_trainer`."""

    shares_inner_trainer = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # A subclass that builds `_trainer` calls `super(DefaultTrainer, self).__init__()`.
        (SimpleTrainer if args or kwargs else TrainerBase).__init__(self, *args, **kwargs)

    def run_step(self) -> StepResult | None:
        return self._inner_trainer.run_step() if self._inner_trainer else super().run_step()

    def _default_inner(self) -> SimpleTrainer:
        return view_as(SimpleTrainer if self.precision.dtype == torch.float32 else AMPTrainer, self)

    @property
    def _last_eval_results(self) -> Any:
        if self.results is None:
            raise AttributeError("There has been no evaluation yet.")
        return self.results

    @_last_eval_results.setter
    def _last_eval_results(self, results: Any) -> None:
        self.results = results
