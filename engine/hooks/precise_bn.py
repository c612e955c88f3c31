"""The hook that recomputes BatchNorm statistics for the current weights."""

import itertools
import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from engine.data import TrainLoader
from engine.data.feed import make_feed
from engine.events import EventStorage
from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.loop.period import Period
from engine.parallel import strategy_of, unwrap_model
from engine.parallel.buffers import snapshot
from engine.utils import InputError, preserved_random_state, report_progress
from engine.utils.devices import device_of

logger = logging.getLogger(__name__)


@HOOK_REGISTRY.register()
class PreciseBN(HookBase):
    """Replaces BatchNorm's moving averages with exact ones, every `period` and at the end.

    Args:
        period: as for `EvalHook`, which runs after this.
        data_loader: a separate loader, which gives the `num_iter` batches to average over.
    """

    priority = Priority.WEIGHTS

    def __init__(
        self, period: int | str, model: nn.Module, data_loader: Iterable[Any], num_iter: int
    ) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # fvcore.nn still uses TorchScript
            from fvcore.nn import precise_bn
        self._fvcore = precise_bn
        self._period = Period.of(period)
        self._model = unwrap_model(model)
        self._loader = data_loader
        self._num_iter = num_iter
        strategy = strategy_of(model)
        if not strategy.runs_whole_model:
            raise InputError(
                f"PreciseBN needs the whole forward pass, which {strategy.name} splits."
            )

    def after_step(self) -> None:
        if self._period.is_due(self.trainer) or self.trainer.is_last_step:
            if self.trainer.on_all_ranks(self):  # its data may fail to load
                self.trainer.secure_progress()
            self.update_stats()
            if self.trainer.on_all_ranks(self):  # or else the next step does this
                self.trainer._recovery.share_bad_samples()

    def update_stats(self) -> None:
        """Recompute the statistics now."""
        if not (layers := self._fvcore.get_bn_modules(self._model)):
            logger.info("PreciseBN has no BatchNorm layer in training mode to update.")
            return
        if isinstance(self._loader, TrainLoader):  # so that a resumed run reads the same batches
            self._loader.position = self.trainer.iter * self._num_iter * self._loader.batch_size
        restore = snapshot(layers)
        # A temporary storage keeps the model's own metrics out of the training metrics.
        with preserved_random_state(), EventStorage(self.trainer.iter):
            self._fvcore.update_bn_stats(self._model, self._inputs(), self._num_iter)
        if not torch.cat([layer.running_var.cpu() for layer in layers]).isfinite().all():
            logger.warning("PreciseBN's statistics are not finite, so the moving averages stay.")
            restore()

    def _inputs(self) -> Iterator[Any]:
        plain_model = getattr(self.trainer, "loss_fn", None) is not None
        device = device_of(self._model) if getattr(self.trainer, "moves_batches", True) else None
        feed = make_feed(self._loader, device, self.trainer.epoch, strategy_of(self._model).mesh)
        if not feed.why_no_replacement():
            self.trainer._recovery.watch(feed)
        for batch in itertools.islice(feed, self._num_iter):
            report_progress()
            yield batch[0] if plain_model else batch
