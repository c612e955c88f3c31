"""Naming the samples and the layers that contribute most to a finite step."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase

from engine import comm
from engine.modeling.modes import preserved_modes

from .probes import Loss, MicroBatch, Probes
from .tracing import largest_value

_SHOWN = 5
_OUTLIER_RATIO = 3


def find_largest_layers(probes: Probes) -> dict[str, Any]:
    """Return the `largest_layers` by their present gradients, and the first one as `module`."""
    norms = _gradient_norms(probes)
    names = sorted(norms, key=lambda name: -_or_infinity(norms[name]))[:_SHOWN]
    layers = [{"module": name, "grad_norm": norms[name]} for name in names]
    return {"module": names[0] if names else None, "largest_layers": layers}


def find_largest_samples(probes: Probes) -> dict[str, Any]:
    """Run each sample alone. Return the `largest_samples`, and as `offenders` the outliers."""
    batches, samples, scores = [batch for batch, _ in probes.micro_batches()], [], []
    with preserved_modes(probes.model), torch.compiler.set_stance("force_eager"):
        for module in probes.model.modules():
            if isinstance(module, _NormBase):  # a sample's own statistics would hide its scale
                module.training = False
        for batch, position in ((b, p) for b in batches for p in range(b.size)):
            loss, weight, _ = _run_alone(probes, batch, position)
            norm = math.hypot(*_gradient_norms(probes).values())
            # Through BatchNorm, a huge input spoils the other samples even if its own loss is low.
            value = largest_value(batch.take([position]))
            measures = {"loss": loss, "grad_norm": norm, "largest_value": value}
            samples.append(batch.describe(position) | measures)
            scores.append((abs(loss) * weight, norm * weight, value))
    ratio, count, order = max(map(_ranking, zip(*scores, strict=True)))
    count, notes = (count, []) if ratio >= _OUTLIER_RATIO else (1, ["No sample stands out."])
    ranked = [samples[place] for place in order[: max(count, _SHOWN)]]
    found = {"offenders": ranked[:count], "largest_samples": ranked, "notes": notes}
    return found | {"rank": ranked[0]["rank"]}


def _run_alone(probes: Probes, batch: MicroBatch, position: int) -> Loss:
    try:
        return probes.run(
            batch, [position] * min(batch.size, 2)
        )  # many models squeeze a single one
    except (RuntimeError, ValueError):  # the model or the pipeline needs the batch's own size
        return probes.run(batch, [position] * batch.size)


def _gradient_norms(probes: Probes) -> dict[str, float]:
    """Return each module's, over its own parameters. A pipeline's stages have different ones."""
    gradients = probes.gradients()
    norms = probes.trainer.strategy.tensor_norms([*gradients.values()], 2.0)
    by_rank = comm.all_gather(dict(zip(gradients, map(float, norms), strict=True)))
    modules: dict[str, float] = defaultdict(float)
    for name, norm in {name: norm for own in by_rank for name, norm in own.items()}.items():
        module = name.rpartition(".")[0]
        modules[module] = math.hypot(modules[module], norm)
    return modules


def _ranking(scores: Iterable[float]) -> tuple[float, int, list[int]]:
    """Sort the places by value, and find the steepest drop from a value that is above the mean.

    Returns:
        The ratio of that drop, the number of values before it, and the sorted places.
    """
    values = list(map(_or_infinity, scores))
    order = sorted(range(len(values)), key=lambda place: -values[place])
    mean, pairs = sum(values) / len(values), itertools.pairwise(values[place] for place in order)
    drops = [
        (high / max(low, 1e-30), count)
        for count, (high, low) in enumerate(pairs, 1)
        if high >= mean and high > low
    ]
    return *max(drops, default=(1.0, 1)), order


def _or_infinity(value: float) -> float:
    return math.inf if math.isnan(value) else value
