"""The hooks that need more than their Hookline counterparts have, and those of `HOOKS`."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from detectron2.engine.hooks import BestCheckpointer as TheirBestCheckpointer
from detectron2.engine.hooks import PreciseBN as TheirPreciseBN

from engine import HookBase, hooks
from engine.checkpoint import DetectionCheckpointer, SaveOptions
from engine.events import WRITER_REGISTRY

from .job import job


def configured_hooks(model: Any, checkpointer: Any) -> list[HookBase]:
    """Build the hooks in `HOOKS`."""
    cfg = job.settings.apply("HOOKS")
    offered = {"model": model, "checkpointer": checkpointer, "output_dir": cfg.OUTPUT_DIR}
    offered["eval_period"] = job.eval_period
    return [hooks.HOOK_REGISTRY.build(entry, **offered) for entry in cfg.HOOKS]


class _InOrder:
    """All of a script's hooks have one priority, so they run in the order of their registration."""

    priority: Any = hooks.Priority.USER


class IterationTimer(_InOrder, hooks.IterationTimer):
    pass


class LRScheduler(_InOrder, hooks.LRScheduler):
    """Has the private members that a subclass's own `after_step` uses."""

    def before_train(self) -> None:
        super().before_train()
        self._optimizer = self.optimizer
        self._best_param_group_id = self.get_best_param_group_id(self.optimizer)


class PeriodicWriter(_InOrder, hooks.PeriodicWriter):
    """Applies `WRITERS` and `LOG_PERIOD`, the first time that a script builds one."""

    def __init__(self, writers: Iterable[Any], period: int = 20) -> None:
        cfg, extra = job.settings.apply("WRITERS", "LOG_PERIOD"), []
        if not job.has_writer:
            job.has_writer = True
            period = cfg.LOG_PERIOD if "LOG_PERIOD" in job.settings.given else period
            extra = [
                WRITER_REGISTRY.build(w, cfg=cfg, output_dir=cfg.OUTPUT_DIR) for w in cfg.WRITERS
            ]
        super().__init__([*extra, *writers], period)


class PeriodicCheckpointer(_InOrder, hooks.PeriodicCheckpointer):
    """Saves the state of all ranks, though scripts register it on rank 0 alone."""

    def __init__(
        self,
        checkpointer: Any,
        period: int,
        max_iter: int | None = None,
        max_to_keep: int | None = None,
        file_prefix: str = "model",
    ) -> None:
        max_to_keep = job.settings.apply("SOLVER.MAX_TO_KEEP").SOLVER.MAX_TO_KEEP or max_to_keep
        self._has_own_step = type(self).step is not PeriodicCheckpointer.step
        gather = not self._has_own_step
        super().__init__(checkpointer, period, max_iter, max_to_keep, file_prefix, gather=gather)
        self.path_manager = checkpointer.path_manager
        self.recent_checkpoints: list[str] = []

    def after_step(self) -> None:
        if self._has_own_step:
            self.step(self.trainer.iter)
        else:
            super().after_step()


class EvalHook(_InOrder, hooks.EvalHook):
    """With `--keep-loader`, an evaluation advances the random state, as in Detectron2."""

    preserves_modes = False

    def __init__(self, eval_period: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(eval_period, *args, **kwargs)
        self.preserves_random_state = not job.keep_loader
        job.eval_period = job.eval_period or eval_period

    @property
    def _period(self) -> int:
        return self.period.count

    @_period.setter
    def _period(self, period: int) -> None:
        self.period = hooks.Period.of(period)


class BestCheckpointer(HookBase, TheirBestCheckpointer):
    """Detectron2's, which also keeps its best value over a resume and saves averaged weights."""

    after_step = TheirBestCheckpointer.after_step

    def after_train(self) -> None:
        if self.trainer.error is None:
            self._best_checking()

    def _best_checking(self) -> None:
        with ExitStack() as stack:
            for hook in self.trainer.hooks:
                stack.enter_context(hook.around_evaluation())
            if isinstance(self._checkpointer, DetectionCheckpointer):
                stack.enter_context(self._checkpointer.saving(SaveOptions(latest=False)))
            super()._best_checking()

    def state_dict(self) -> dict[str, Any]:
        return {"best": (self._val_metric, self.best_metric, self.best_iter)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if state_dict["best"][0] == self._val_metric:
            _, self.best_metric, self.best_iter = state_dict["best"]


class PreciseBN(_InOrder, hooks.PreciseBN):
    """Hookline's or, with `--keep-loader`, Detectron2's, which reads on where it last stopped."""

    def __init__(self, period: int, model: Any, data_loader: Any, num_iter: int) -> None:
        super().__init__(period, model, data_loader, num_iter)
        self._theirs = job.keep_loader and TheirPreciseBN(period, model, data_loader, num_iter)

    def update_stats(self) -> None:
        if self._theirs:
            self._theirs.update_stats()
        else:
            super().update_stats()
