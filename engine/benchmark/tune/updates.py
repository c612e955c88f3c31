"""Records a job's first updates, and compares them with those of the starting config.

How far rounding moves an update depends on the model, and differs by orders of magnitude. So it is
measured: the starting config runs once more, from weights with errors of the size of that rounding.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from engine.config import CfgNode
from engine.loop.hook_base import HookBase
from engine.parallel import unwrap_model
from engine.parallel.full_state import gather_whole
from engine.parallel.objective import TOTAL
from engine.parallel.optimizer_state import parameters_of
from engine.parallel.shards import local_part
from engine.parallel.wrappers import named_parameters

CHECKED_STEPS = 3  # a CUDA graph is replayed from the third on
_MARGIN = 4  # how many times the effect of the perturbation a difference may be
_SKETCH_ROWS, _SKETCH_COLUMNS = 8, 127
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
# float32's has room for the errors of long sums in another order.
_ROUNDING = {"float32": 2.0**-17, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def rounding_of(cfg: CfgNode) -> float:
    """Return the relative rounding error of the coarsest type that `cfg` computes or sends in."""
    cuda, amp = cfg.MODEL.DEVICE.startswith("cuda"), cfg.SOLVER.AMP
    types = [cfg.MODEL.DTYPE, cfg.PARALLEL.DDP.COMPRESSION or "float32"]
    if amp.ENABLED:
        types.append(amp.DTYPE or ("float16" if cuda else "bfloat16"))
    # TF32 has the digits of float16, and cuDNN uses it by default.
    products = cfg.FLOAT32_PRECISION or ("high" if cuda else "highest")
    types.append({"highest": "float32", "high": "float16", "medium": "bfloat16"}[products])
    return max(_ROUNDING[name] for name in types)


class Sketch(NamedTuple):
    """A random linear projection of a tensor, which about preserves the norms of differences."""

    values: np.ndarray
    size: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Sketch":
        flat = tensor.to_dense().flatten()
        flat = torch.view_as_real(flat).flatten() if flat.is_complex() else flat
        rows = nn.functional.pad(flat.double(), (0, -len(flat) % _SKETCH_COLUMNS))
        rows = rows.view(-1, _SKETCH_COLUMNS)
        return cls(((_signs(len(rows)) @ rows) / math.sqrt(_SKETCH_ROWS)).numpy(), len(flat))


@functools.lru_cache(8)
def _signs(count: int) -> torch.Tensor:
    bits = torch.randint(2, (_SKETCH_ROWS, count), generator=torch.Generator().manual_seed(0))
    return 2 * bits.double() - 1


Sketches = dict[str, Sketch]


@dataclass
class Update:
    """What the first steps computed.

    Attributes:
        gradients: those of each backward pass, by parameter.
        results: the steps' losses, and what they added to the parameters and to the buffers.
    """

    gradients: list[Sketches] = field(default_factory=list)
    results: dict[str, Sketches] = field(default_factory=dict)


class UpdateRecorder(HookBase):
    """Records the first `CHECKED_STEPS` on rank 0. They run without dropout.

    Args:
        perturbation: the relative size of the random errors that it first adds to the weights.

    Attributes:
        seconds: the time that it has taken in those steps.
    """

    def __init__(self, perturbation: float) -> None:
        self.update = Update()
        self.seconds = 0.0
        self._perturbation = perturbation
        self._patches = ExitStack()
        self._initial: Sketches = {}

    def before_train(self) -> None:
        if self._perturbation:
            _perturb(self.trainer.model, self._perturbation)
        if scaling := self.trainer.precision.state_dict():  # float16 starts with overflows
            self.trainer.precision.load_state_dict(scaling | {"scale": 256.0})
        self._initial = self._sketch(self.trainer.strategy.model_state(self.trainer.model))
        self._patches.enter_context(_without_dropout())
        self.seconds = 0.0

    def after_backward(self) -> None:
        if self.trainer.iter < CHECKED_STEPS:
            trained = set(parameters_of(self.trainer.objective.optimizer))
            named = named_parameters(unwrap_model(self.trainer.model)).items()
            found = {name: p.grad for name, p in named if p in trained and p.grad is not None}
            self.update.gradients.append(self._sketch(self.trainer.strategy.export(found)))

    def after_step(self) -> None:
        if self.trainer.iter + 1 != CHECKED_STEPS:
            return
        self._patches.close()
        parameters = named_parameters(unwrap_model(self.trainer.model))
        final = self._sketch(self.trainer.strategy.model_state(self.trainer.model))
        for name, (values, size) in final.items():
            kind = "parameters" if name in parameters else "buffers"
            change = values - self._initial[name].values if name in self._initial else values
            self.update.results.setdefault(f"The change of the {kind}", {})[name] = Sketch(
                change, size
            )
        self.trainer.storage.losses.share()
        losses = [value for value, _ in self.trainer.storage.history(TOTAL).last(CHECKED_STEPS)]
        self.update.results["The loss"] = {TOTAL: Sketch.of(torch.tensor(losses))}

    def _sketch(self, exported: dict[str, Any]) -> Sketches:
        began = time.perf_counter()
        whole = gather_whole(self.trainer.strategy, exported).items()
        sketches = {name: Sketch.of(each) for name, each in whole if _is_inexact(each)}
        self.seconds += time.perf_counter() - began
        return sketches


def _is_inexact(value: object) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())


@torch.no_grad()
def _perturb(model: nn.Module, size: float) -> None:
    """Each parameter has its own seed, so that its replicas stay equal."""
    for seed, parameter in enumerate(model.parameters()):
        if not (is_lazy(parameter) or parameter.is_meta) and _is_inexact(parameter):
            values = local_part(parameter)
            noise = torch.randn(values.shape, generator=torch.Generator().manual_seed(seed))
            values.mul_(1 + size * noise.to(values.device))


@contextmanager
def _without_dropout() -> Iterator[None]:
    """Other micro-batches, memory layouts and kernels would each draw other masks."""
    attend: Callable[..., torch.Tensor] = nn.functional.scaled_dot_product_attention

    def keep(input: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return input

    def attend_to_all(*args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) > 4:
            return attend(*args[:4], 0.0, *args[5:], **kwargs)
        return attend(*args, **{**kwargs, "dropout_p": 0.0})

    replaced = dict.fromkeys(_DROPOUTS, keep) | {"scaled_dot_product_attention": attend_to_all}
    with patch.multiple(nn.functional, **replaced):  # type: ignore[call-overload]
        yield


class Difference(NamedTuple):
    """The relative difference of one part of an update, and how large it may be."""

    part: str
    found: float
    allowed: float

    def __str__(self) -> str:
        if self.found == math.inf:
            return f"{self.part} is not finite."
        return f"{self.part} differs by {self.found:.1e}; rounding explains {self.allowed:.1e}."


def compare(
    update: Update, reference: Update, perturbed: Update, rounding: float
) -> list[Difference]:
    """Return how `update` differs from `reference`. The first entry is for the first gradients.

    Args:
        perturbed: the reference's update with a perturbation of `rounding`.
    """
    if len(update.gradients) != len(reference.gradients):
        return [Difference("The number of backward passes", 1.0, 0.0)]
    differences = []
    passes = zip(update.gradients, reference.gradients, perturbed.gradients, strict=True)
    for number, sketches in enumerate(passes, 1):
        whole, *tensors = _compare_tensors(*sketches, rounding)
        tensors.sort(key=lambda each: each.found / each.allowed, reverse=True)
        differences.append(whole._replace(part=f"The gradient of backward pass {number}"))
        differences += [
            each._replace(part=f"The gradient of {each.part} in backward pass {number}")
            for each in tensors
        ]
    # Adam turns rounding errors into whole steps where a gradient is zero, so single tensors vary.
    for part, expected in reference.results.items():
        sketches = update.results.get(part, {}), expected, perturbed.results[part]
        differences.append(_compare_tensors(*sketches, rounding)[0]._replace(part=part))
    return differences


def _compare_tensors(
    found: Sketches, reference: Sketches, perturbed: Sketches, rounding: float
) -> list[Difference]:
    """Return the difference of all tensors together, and then that of each."""
    sizes = {name: each.size for name, each in (found | reference).items()}
    norms, errors, effects = (_distances(each, reference, sizes) for each in ({}, found, perturbed))
    names = [name for name in sizes if math.isfinite(norms[name] + effects[name])]
    norm, error, effect = (math.hypot(*map(each.get, names)) for each in (norms, errors, effects))  # type: ignore[arg-type]
    norm = norm or math.ulp(1.0)
    allowed = _MARGIN * max(effect / norm, rounding)
    differences = [Difference("", error / norm, allowed)]
    count = sum(sizes[name] for name in names) or 1
    for name in names:
        scale = max(norms[name], norm * math.sqrt(max(sizes[name], 1) / count))
        own = _MARGIN * max(effects[name] / scale, 2 * rounding)
        # Small values have errors of the size of the others', and few show the effect poorly.
        if norms[name] < scale or sizes[name] < _SKETCH_COLUMNS:
            own = max(own, allowed)
        differences.append(Difference(name, errors[name] / scale, own))
    return differences


def _distances(first: Sketches, second: Sketches, names: Mapping[str, int]) -> dict[str, float]:
    """A missing tensor counts as zeros, and a distance that is not a number as infinite."""
    zeros, distances = Sketch(np.zeros(()), 0), {}
    for name in names:
        with np.errstate(invalid="ignore"):
            distance = np.linalg.norm(
                first.get(name, zeros).values - second.get(name, zeros).values
            )
        distances[name] = math.inf if np.isnan(distance) else float(distance)
    return distances
