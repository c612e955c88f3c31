"""Naming the samples and the module that make a step's loss or gradient not finite."""

import itertools
import math
from collections import deque
from typing import Any

from engine import comm

from .probes import Loss, MicroBatch, Probes
from .tracing import Fault, is_finite, non_finite_modules, trace


def has_failed(probes: Probes, loss: Loss) -> bool:
    """Return whether `loss`, or a gradient of the latest passes, is not finite."""
    return not math.isfinite(loss.mean) or bool(non_finite_modules(probes.gradients()))


def find_offenders(probes: Probes) -> dict[str, Any]:
    """Return `offenders`, the first of their faults, and `notes`; or nothing if no pass fails."""
    offenders: list[dict[str, Any]] = []
    faults, samples, has_finite_data = [], 0, True
    for batch, loss in probes.micro_batches():
        samples += batch.size
        if has_failed(probes, loss):
            bad, good = _bisect(probes, batch)
            faults.append((batch.number, batch.rank, _first_fault(probes, batch, good)))
            offenders += map(batch.describe, bad)
            has_finite_data &= is_finite(batch.batch)
    if not faults:
        return {}
    _, rank, fault = min(faults)
    notes = []
    if len(offenders) == samples > 1 and has_finite_data:
        notes = [
            "Every sample of the step fails, so look at the model, its weights and the device."
        ]
        return fault._asdict() | {"notes": notes}
    if not offenders:
        notes = ["The samples fail only in this combination, so none is named."]
    return fault._asdict() | {"rank": rank, "offenders": offenders, "notes": notes}


def _bisect(probes: Probes, batch: MicroBatch) -> tuple[list[int], list[int]]:
    """Return the positions of the samples that make `batch` fail, and of those that do not.

    The rows of a tensor do not show them, since BatchNorm or a loss mixes the samples.
    """
    bad: list[int] = []
    good: list[int] = []
    failing = deque([range(batch.size)])
    while failing:
        if len(group := failing.popleft()) == 1:
            bad += group
            continue
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            if has_failed(probes, probes.run(batch, _keeping(half, good or half, batch.size))):
                failing.append(half)
            else:
                good += half
    return sorted(bad), good


def _keeping(kept: range | list[int], fillers: range | list[int], size: int) -> list[int]:
    """The samples that are kept stay in their places, and so get the same dropout masks."""
    others = itertools.cycle(fillers)
    return [position if position in kept else next(others) for position in range(size)]


def _first_fault(probes: Probes, batch: MicroBatch, good: list[int]) -> Fault:
    """An attention mask is infinite in any batch. The `good` samples show such outputs."""
    faults = trace(probes.model, lambda: probes.run(batch), allows_masks=not good)
    if good:
        usual = trace(probes.model, lambda: probes.run(batch, _keeping(good, good, batch.size)))
        faults = [fault for fault in faults if fault not in usual]
    # All ranks had the same batch, so a rank is worth naming only if others had no fault.
    is_local = 0 < len({fault.rank for fault in faults}) < comm.get_world_size()
    rank = faults[0].rank if is_local else None
    if faults and faults[0].phase == "forward":
        return faults[0]._replace(rank=rank)
    if not math.isfinite(probes.run(batch).mean):
        return Fault("forward", None)
    # The root's own code, such as its loss, is less help than the first layer that it reaches.
    module = next((fault.module for fault in faults if fault.module), "" if faults else None)
    return Fault("backward", module, faults[0].operation if faults else None, rank)
