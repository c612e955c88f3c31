"""The hook that describes the model at the start of a run."""

import logging

from engine import comm
from engine.loop.hook_base import HookBase
from engine.modeling.summary import FlopCounter, parameter_table
from engine.parallel import unwrap_model

logger = logging.getLogger(__name__)


class ModelSummary(HookBase):
    """Logs the model's wrapper and parameters and, with `count_flops`, the first step's FLOPs."""

    # It runs last, so it counts only the model's work, inside any context of other hooks.
    priority = float("inf")

    def __init__(self, count_flops: bool = True) -> None:
        self._count_flops = count_flops
        self._counter: FlopCounter | None = None

    def before_train(self) -> None:
        model, ranks = self.trainer.model, comm.get_world_size()
        bare = unwrap_model(model)
        logger.info(
            "Model: %s, wrapper: %s, strategy: %s on %d rank%s\n%s",
            type(bare).__name__,
            "none" if bare is model else type(model).__name__,
            self.trainer.strategy.name,
            ranks,
            "s" * (ranks > 1),
            parameter_table(bare),
        )

    def before_step(self) -> None:
        if self._count_flops and self.trainer.iter == 0:
            self._counter = FlopCounter().__enter__()

    def after_backward(self) -> None:
        if self._counter is not None and (flops := self._stop_counting()):
            logger.info("FLOPs: %s in this rank's forward and backward passes.", f"{flops:,}")

    def after_step(self) -> None:
        if self._counter is not None:
            self._stop_counting()

    def on_exception(self, error: BaseException) -> None:
        self._stop_counting()

    def _stop_counting(self) -> int:
        counter, self._counter = self._counter, None
        if counter is None:
            return 0
        counter.__exit__(None, None, None)
        return counter.flops
