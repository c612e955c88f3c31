"""Checks of a hook's arguments, and of the ranks on which it is registered."""

import math
from collections.abc import Callable, Collection
from typing import Any

from engine.loop.hook_base import HookBase
from engine.utils import InputError, did_you_mean


def as_number(
    hook: HookBase, name: str, value: Any, accepts: Callable[[float], bool], wanted: str
) -> float:
    """Return `value` as a float, or raise unless `accepts` it. `wanted` describes valid values."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if math.isnan(number) or not accepts(number):
        raise InputError(f"{type(hook).__name__}'s {name} is {value!r}. Use {wanted}.")
    return number


def as_positive_int(hook: HookBase, name: str, value: Any) -> int:
    """Return `value` as an int, or raise unless it is a positive integer."""
    wanted = "a whole number from 1 up"
    return int(as_number(hook, name, value, lambda n: n >= 1 and n.is_integer(), wanted))


def require_every_rank(hook: HookBase, reason: str) -> None:
    """Raise unless every rank has `hook`. Call this from `before_train`."""
    if not hook.trainer.on_all_ranks(hook):
        raise InputError(f"Register {type(hook).__name__} on every rank: {reason}.")


def require_whole_model(hook: HookBase) -> None:
    """Raise if the model is sharded and some rank lacks `hook`."""
    strategy = hook.trainer.strategy
    if strategy.sharded:
        require_every_rank(hook, f"under {strategy.name} no rank has the whole model")


def require_metric(hook: HookBase, name: str, known: Collection[str]) -> None:
    """Raise unless the metric `name` is in `known`."""
    if name not in known:
        raise InputError(
            f"{type(hook).__name__} watches {name}, which has not appeared."
            f"{did_you_mean(name, known)} The metrics are: {', '.join(sorted(known))}."
        )
