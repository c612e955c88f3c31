"""An exponential moving average of the weights."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from engine.checkpoint.frozen import WEIGHT_COPIES_KEY
from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.parallel import strategy_of, unwrap_model
from engine.parallel.buffers import can_overwrite, owner_of
from engine.parallel.lazy import when_initialized
from engine.parallel.shards import local_part
from engine.parallel.wrappers import named_parameters, plain_name
from engine.utils import InputError
from engine.utils.layouts import is_strided

from .checks import as_number, require_every_rank

logger = logging.getLogger(__name__)


@HOOK_REGISTRY.register()
class EMA(HookBase):
    """Keeps a moving average of the parameters and BatchNorm statistics, for evaluation.

    Every evaluation, `--eval-only` too, scores the average, and `model_best.pth` holds it as its
    model. Other checkpoints hold the trained weights, with the average in this hook's state.

    Args:
        decay: each step makes the average `decay * average + (1 - decay) * weights`.
        warmup: limit the decay to `(1 + n) / (10 + n)` after n steps, so that the initial
            weights decay quickly.
    """

    priority = Priority.WEIGHTS
    same_on_all_ranks = True  # BatchNorm's statistics differ, but only rank 0's are ever used

    def __init__(self, decay: float = 0.999, warmup: bool = False) -> None:
        self._decay = as_number(self, "decay", decay, lambda d: 0 <= d < 1, "0 <= decay < 1")
        self._warmup = warmup
        self._started = False
        self._updates: int | torch.Tensor = 0
        self._locations: dict[str, tuple[nn.Module, str]] = {}
        self._averages: dict[str, torch.Tensor] = {}

    def before_train(self) -> None:
        require_every_rank(self, "the others would evaluate weights that are not averaged")
        self._start()
        logger.info(
            "EMA: evaluations and model_best.pth use the averaged weights. Other checkpoints hold "
            "the trained ones, and the average for --eval-only."
        )

    @property
    def _weights(self) -> dict[str, torch.Tensor]:
        """The model's tensors. They are looked up each time, because `PreciseBN` replaces some."""
        return {name: getattr(*location) for name, location in self._locations.items()}

    def _start(self) -> None:
        if self._started:
            return
        self._started = True
        self._add_averages()
        when_initialized(self.trainer.model, lambda _: self._add_averages())

    def _add_averages(self) -> None:
        self._locations |= _tensor_locations(self.trainer.model)
        for name, tensor in self._weights.items():
            if name in self._averages:
                continue
            # Half precision would round away an update of one thousandth.
            dtype = torch.promote_types(tensor.dtype, torch.float32)
            self._averages[name] = tensor.detach().to(dtype, copy=True)

    @torch.no_grad()
    def after_step(self) -> None:
        result = self.trainer.step_result
        skipped = False if result is None else result.skipped
        if skipped is True:
            return
        averages = [local_part(average) for average in self._averages.values()]
        pairs = zip(self._weights.values(), averages, strict=True)
        current = [local_part(tensor).to(average.dtype) for tensor, average in pairs]
        if isinstance(skipped, torch.Tensor):
            return self._update_on_device(averages, current, ~skipped)
        decay, updates = self._decay, int(self._updates)
        if self._warmup:
            decay = min(decay, (1 + updates) / (10 + updates))
        if current:
            get_ema_multi_avg_fn(decay)(averages, current, None)
        self._updates = updates + 1

    def _update_on_device(
        self, averages: list[torch.Tensor], current: list[torch.Tensor], applies: torch.Tensor
    ) -> None:
        """A step that was skipped has a weight of 0, so the host need not know of it."""
        updates = torch.zeros_like(applies, dtype=torch.int64) + self._updates
        weight = torch.full_like(applies, 1 - self._decay, dtype=torch.float32)
        weight = (weight.maximum(9 / (10 + updates)) if self._warmup else weight) * applies
        for average, values in zip(averages, current, strict=True):
            average.lerp_(values, weight.to(average))
        self._updates = updates + applies

    @contextmanager
    def around_evaluation(self) -> Iterator[None]:
        """Load the average into the model for the block. This starts no collective."""
        trained = {name: tensor.detach().clone() for name, tensor in self._weights.items()}
        try:
            _copy(self._averages, into=self._weights)
            yield
        finally:
            _copy(trained, into=self._weights)

    def before_eval_only(self, model: nn.Module, state: dict[str, Any] | None) -> None:
        if state:
            strategy_of(model).load_model_state(model, state["average"])
            logger.info("EMA: evaluating the averaged weights (%d steps).", state["updates"])
        else:
            logger.warning("EMA: the file holds no average, so its weights are scored as they are.")

    def state_dict(self) -> dict[str, Any]:
        if not self._started:
            return {}
        # A tied weight is saved under each name, so that the average can replace a model's weights.
        by_tensor = {id(tensor): self._averages[name] for name, tensor in self._weights.items()}
        named = named_parameters(unwrap_model(self.trainer.model)).items()
        tied = {name: by_tensor[id(p)] for name, p in named if id(p) in by_tensor}
        average = self.trainer.strategy.export(tied | self._averages)
        return {"updates": int(self._updates), "average": average, WEIGHT_COPIES_KEY: "average"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._start()
        self._add_averages()  # loading the weights may have initialized lazy ones
        self._updates = state_dict["updates"]
        saved = state_dict["average"]
        # A checkpoint that leaves out a frozen weight also leaves out its average, which equals it.
        _copy(self._weights, into={k: v for k, v in self._averages.items() if k not in saved})
        self.trainer.strategy.restore(
            {k: v for k, v in self._averages.items() if k in saved}, saved
        )


def _tensor_locations(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Return the module and attribute of each tensor to average, omitting masks and the like."""
    model = unwrap_model(model)
    statistics = [
        (name, buffer)
        for name, buffer in model.named_buffers()
        if name.rpartition(".")[2] in ("running_mean", "running_var")
    ]
    locations = {}
    for name, tensor in (*model.named_parameters(), *statistics):
        has_values = not tensor.is_meta and not nn.parameter.is_lazy(tensor)
        if has_values and not is_strided(tensor) and tensor.requires_grad:
            raise InputError(f"EMA cannot average {name}, a sparse tensor. Remove EMA from HOOKS.")
        is_writable = has_values and can_overwrite(local_part(tensor).detach())  # or else frozen
        if is_writable and (tensor.is_floating_point() or tensor.is_complex()):
            locations[plain_name(model, name)] = owner_of(model, name)
    return locations


@torch.no_grad()
def _copy(values: dict[str, torch.Tensor], into: dict[str, torch.Tensor]) -> None:
    for name, tensor in into.items():
        # A new version number would make the next save compute a frozen weight's checksum again.
        is_frozen = isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        (tensor.data if is_frozen else tensor).copy_(values[name])
