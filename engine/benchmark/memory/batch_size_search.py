"""Finds each strategy's largest batch within a memory limit."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tqdm import tqdm

from engine.config import CfgNode
from engine.memory.usage import format_bytes
from engine.utils import InputError

from .dry_run import with_overrides
from .predict import Predictor, batch_unit, count_stages
from .results import Fit

_STRATEGIES = ("ddp", "zero", "fsdp", "pipeline")
_MAX_UNITS = 2**24  # ends the search for a model whose memory does not grow with its batch


class _Peak(NamedTuple):
    strategy: str
    peak: int  # of the fullest rank, in a step or at start-up
    activations: int


def compare_strategies(predictor: Predictor, limit: int) -> list[Fit]:
    """Search under each strategy. A job of one rank tries only the configured one."""
    names = _STRATEGIES if predictor.world_size > 1 else (predictor.cfg.PARALLEL.STRATEGY,)
    fits = []
    for name in tqdm(names, "Fitting each strategy", leave=False, disable=None):
        cfg = with_overrides(predictor.cfg, {"PARALLEL.STRATEGY": name})
        if (stages := count_stages(cfg, predictor.world_size)) > cfg.PARALLEL.PIPELINE.CHUNKS:
            cfg = with_overrides(cfg, {"PARALLEL.PIPELINE.CHUNKS": stages})
        try:
            fits.append(_fit(predictor, cfg, limit))
        except InputError as error:
            fits.append(Fit(name, cfg.SOLVER.IMS_PER_BATCH, remark=str(error)))
    return fits


def _fit(predictor: Predictor, cfg: CfgNode, limit: int) -> Fit:
    unit, batch = batch_unit(cfg, predictor.world_size), predictor.valid_batch(cfg)
    start = batch // unit

    @functools.cache
    def need(units: int) -> _Peak:
        name, ranks = predictor.predict(with_overrides(cfg, {"SOLVER.IMS_PER_BATCH": units * unit}))
        return _Peak(
            name,
            max(rank.needed_bytes for rank in ranks),
            max(rank.usage.highest["activations"] for rank in ranks),
        )

    def peak(units: int) -> int:
        try:
            return need(units).peak
        except ValueError:  # BatchNorm, for one, rejects a batch of one value
            if units > 1:
                raise
            return max(need(2).peak, limit + 1)

    first = need(start)
    growth = max(first.activations // start, 1)
    if predictor.real_tensors:
        units, at_largest = _extrapolate(need(start), need(start + 1), start, limit)
        remark = f"estimated from batches of {batch} and {batch + unit}, on real tensors."
    else:
        units = largest_within(peak, limit, start, growth)
        at_largest = peak(units) if units else None
        remark = "" if units else f"even the smallest batch needs over {format_bytes(limit)}."
    if (stages := count_stages(cfg, predictor.world_size)) > 1:
        remark = f"{stages} stages and {cfg.PARALLEL.PIPELINE.CHUNKS} chunks; {remark}".rstrip("; ")
    return Fit(first.strategy, batch, first.peak, units * unit, at_largest, remark)


def largest_within(peak: Callable[[int], int], limit: int, start: int, growth: float) -> int:
    """The largest n at which the rising `peak(n)` is at most `limit`; 0 if there is none.

    Memory is piecewise linear and convex in the batch size, so secant steps need few calls.
    `growth` is a first guess at the slope.
    """
    sizes = {start: peak(start)}

    def crossing(a: int, b: int) -> float:
        rise = sizes[b] - sizes[a]
        return a + (limit - sizes[a]) * (b - a) // rise if rise > 0 else math.inf

    while True:
        below = sorted(n for n in sizes if sizes[n] <= limit)[-2:]
        above = sorted(n for n in sizes if sizes[n] > limit)[:2]
        fits, too_big = max(below, default=0), min(above, default=_MAX_UNITS + 1)
        if too_big - fits <= 1:
            return fits
        if len(sizes) == 1:
            guess = start + (limit - sizes[start]) // growth
        else:
            pairs = [pair for pair in (below, above) if len(pair) == 2] or [below + above]
            guess = min(crossing(*pair) for pair in pairs)
        if guess == math.inf:  # the peak is flat where start-up sets it
            guess = min(64 * fits, (fits + too_big) // 2)
        n = int(min(max(guess, fits + 1), too_big - 1))
        sizes[n] = peak(n)


def _extrapolate(first: _Peak, second: _Peak, start: int, limit: int) -> tuple[int, int | None]:
    """Estimate conservatively from two batches; a search on real tensors could exhaust memory."""
    slopes = (second.peak - first.peak, first.activations // start, 1)
    growth = max(slopes) if first.peak <= limit else max(min(slopes[:2]), 1)
    units = max(start + (limit - first.peak) // growth, 0)
    return units, first.peak + (units - start) * growth if units else None
