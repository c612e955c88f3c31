"""The hook that steps the learning rate scheduler."""

from typing import Any

from fvcore.common.param_scheduler import ParamScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.loop.period import Period
from engine.solver import LRMultiplier
from engine.solver.scheduler_groups import leaves, schedule_new_groups
from engine.solver.scheduler_state import SchedulerState

from .plateau import PlateauMetric

_RECORD = "hookline"  # the hook's own entry in the scheduler's state


@HOOK_REGISTRY.register()
class LRScheduler(HookBase):
    """Records the learning rate as `name`, then steps a scheduler, after each iteration.

    Each other distinct rate is recorded as `name/<group>`. The scheduler follows groups that are
    added in training, and an edit of it takes effect on a resume.

    Args:
        optimizer: by default the trainer's.
        scheduler: a torch scheduler, or an fvcore `ParamScheduler` that multiplies the optimizer's
            rates. By default `trainer.scheduler`. If that is None, the rates are only recorded.
        metric: what torch's `ReduceLROnPlateau` watches; by default the validation loss, or else
            the training loss.
        period: how often that scheduler is stepped; by default after each periodic evaluation, or
            else after each epoch.
    """

    priority: float = Priority.SCHEDULER
    same_on_all_ranks = True

    def __init__(
        self,
        optimizer: Optimizer | None = None,
        scheduler: Any = None,
        *,
        name: str = "lr",
        metric: str = "",
        period: int | str = 0,
    ) -> None:
        self._optimizer = optimizer
        self._scheduler = scheduler
        self._name = name
        self._metric = metric or ""
        self._plateau = PlateauMetric(self, self._metric, Period.of(period))
        self._loaded: dict[str, Any] = {}
        self._state: SchedulerState | None = None
        self._first_state: SchedulerState | None = None  # from `before_train` to `after_train`
        self._known_groups = 0  # how many the scheduler has rates for
        self._logged_group: int | None = None

    @property
    def optimizer(self) -> Optimizer:
        return self._optimizer or self.trainer.optimizer

    @property
    def scheduler(self) -> Any:
        return self._scheduler or getattr(self.trainer, "scheduler", None)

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
        self._first_state = self._scheduler_state()
        if self._logged_group is None:
            self._logged_group = self.get_best_param_group_id(self.optimizer)
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self._plateau.start(self.scheduler)
            self.priority = Priority.SELECTION  # after the evaluation
            self.trainer.register_hooks([])  # this sorts the hooks again

    @staticmethod
    def get_best_param_group_id(optimizer: Optimizer) -> int:
        """Return the index of the first group that has the rate of the most parameters."""
        groups = optimizer.param_groups
        votes = [sum(len(g["params"]) for g in groups if g["lr"] == own["lr"]) for own in groups]
        return votes.index(max(votes))

    def after_backward(self) -> None:
        groups = self.optimizer.param_groups
        if len(groups) != self._known_groups:
            self._scheduler_state()  # a hook may have built a new scheduler for all groups
            if self.scheduler is not None:
                schedule_new_groups(self.scheduler, groups, self._known_groups)
            self._known_groups = len(groups)

    def after_step(self) -> None:
        groups = self.optimizer.param_groups
        if len(groups) != self._known_groups:  # a user's `run_step` may not have called this
            LRScheduler.after_backward(self)
        self._record_rates(groups)
        if isinstance(scheduler := self.scheduler, ReduceLROnPlateau):
            self._plateau.after_step()
        elif scheduler is not None:
            scheduler.step()

    def after_train(self) -> None:
        self._first_state = None
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self._plateau.after_train()

    def _record_rates(self, groups: list[dict[str, Any]]) -> None:
        storage = self.trainer.storage
        rates = {float(groups[self._logged_group or 0]["lr"]): self._name}
        for index, group in enumerate(groups):
            if (rate := float(group["lr"])) not in rates:
                name = f"{self._name}/{group.get('name', f'group_{index}')}"
                rates[rate] = f"{name}_{index}" if name in rates.values() else name
        for rate, name in rates.items():
            storage.put_scalar(name, rate, smoothing_hint=False)

    def _scheduler_state(self) -> SchedulerState:
        scheduler = self.scheduler
        if self._state is None or self._state.scheduler is not scheduler:
            self._state = SchedulerState(scheduler, replaces=self._state)
            rates = getattr(next(leaves(scheduler)), "base_lrs", self.optimizer.param_groups)
            self._known_groups = len(rates)
        return self._state

    def _undo_replacement(self, first: SchedulerState) -> None:
        """Return to the scheduler that training began with, in a rollback."""
        if self._scheduler:
            self._scheduler = first.scheduler
        else:
            self.trainer.scheduler = first.scheduler
        self._state = first

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.scheduler, ParamScheduler):
            return self._loaded
        state = self._scheduler_state()
        record = state.record(self.optimizer.param_groups[: self._known_groups]) | {
            "groups": self._known_groups,
            "logged_group": self._logged_group,
            "plateau": self._plateau.state_dict(),
        }
        return {**state.state_dict(), _RECORD: record}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if isinstance(self.scheduler, ParamScheduler):
            self._loaded = state_dict
            return
        if self._first_state and not state_dict.get(_RECORD, {}).get("is_replacement"):
            self._undo_replacement(self._first_state)
        loader, groups, trainer = self._scheduler_state(), self.optimizer.param_groups, self.trainer
        state = dict(state_dict)
        record = state.pop(_RECORD, {})
        if record:
            self._logged_group = record["logged_group"]
            self._plateau.load_state_dict(record["plateau"])
            if record["plateau"]["metric"] != self._metric:
                state.pop("mode", None)  # a plateau's best value is that of another metric
        self._known_groups = known = min(record.get("groups", len(groups)), len(groups))
        others = [h for h in getattr(trainer, "hooks", ()) if isinstance(h, LRScheduler)]
        is_alone = sum(h.optimizer is self.optimizer for h in others) <= 1
        # Groups that were added after the scheduler's last step join it in the next one.
        later, groups[known:] = groups[known:], []
        try:
            loader.load(state, record, groups, getattr(trainer, "finished_iter", -1) + 1, is_alone)
        finally:
            groups += later
