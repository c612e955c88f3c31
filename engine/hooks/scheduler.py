"""The hook that steps the learning rate scheduler."""

from typing import Any

from fvcore.common.param_scheduler import ParamScheduler
from torch.optim import Optimizer

from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.solver import LRMultiplier


@HOOK_REGISTRY.register()
class LRScheduler(HookBase):
    """Records the learning rate as `name`, then steps a scheduler, after each iteration.

    Args:
        optimizer: by default the trainer's.
        scheduler: a torch scheduler, or an fvcore `ParamScheduler` that multiplies the optimizer's
            rates. By default `trainer.scheduler`.
    """

    priority = Priority.SCHEDULER
    same_on_all_ranks = True

    def __init__(
        self, optimizer: Optimizer | None = None, scheduler: Any = None, *, name: str = "lr"
    ) -> None:
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._name = name
        self._loaded: dict[str, Any] = {}

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer or self.trainer.optimizer

    @property
    def scheduler(self) -> Any:
        return self._scheduler or self.trainer.scheduler

    def before_train(self) -> None:
        groups = self.optimizer.param_groups
        if isinstance(self.scheduler, ParamScheduler):  # max_iter is not known earlier
            for group in groups:
                group.setdefault("initial_lr", group["lr"])
            last_iter, rates = self.trainer.start_iter - 1, [group["lr"] for group in groups]
            self._scheduler = LRMultiplier(
                self.optimizer, self.scheduler, self.trainer.max_iter, last_iter
            )
            if self._loaded:
                for group, rate in zip(groups, rates, strict=True):
                    group["lr"] = rate  # building the scheduler overwrote the loaded rate
                self.load_state_dict(self._loaded)
        self._logged_group = self.get_best_param_group_id(self.optimizer)

    @staticmethod
    def get_best_param_group_id(optimizer: Optimizer) -> int:
        """Return the index of the first group that has the rate of the most parameters."""
        groups = optimizer.param_groups
        votes = [sum(len(g["params"]) for g in groups if g["lr"] == own["lr"]) for own in groups]
        return votes.index(max(votes))

    def after_step(self) -> None:
        rate = self.optimizer.param_groups[self._logged_group]["lr"]
        self.trainer.storage.put_scalar(self._name, rate, smoothing_hint=False)
        self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        unbuilt = isinstance(self.scheduler, ParamScheduler)
        return self._loaded if unbuilt else self.scheduler.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        scheduler = self.scheduler
        if isinstance(scheduler, ParamScheduler):
            self._loaded = state_dict
            return
        if "base_lrs" in state_dict and not isinstance(scheduler, LRMultiplier):
            state_dict = state_dict | {"base_lrs": scheduler.base_lrs}  # they may have been edited
        scheduler.load_state_dict(state_dict)
