"""Refusing, with the reason, a hook's bad arguments and the places where it cannot work."""

import math
from collections.abc import Callable, Collection
from typing import Any

from engine.train_loop import HookBase
from engine.utils import InputError, did_you_mean


def checked_number(
    hook: HookBase, name: str, value: Any, accepts: Callable[[float], bool], wanted: str
) -> float:
    """`value` as a float, if `accepts` does; `wanted` says in words what that takes."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if math.isnan(number) or not accepts(number):
        raise InputError(f"{type(hook).__name__}'s {name} is {value!r}. Use {wanted}.")
    return number


def checked_count(hook: HookBase, name: str, value: Any) -> int:
    """`value`, if it is a whole number from 1 up."""
    wanted = "a whole number from 1 up"
    return int(checked_number(hook, name, value, lambda n: n >= 1 and n.is_integer(), wanted))


def require_every_rank(hook: HookBase, reason: str) -> None:
    """Refuse a hook that only some ranks have. Call it from `before_train`."""
    if not hook.trainer.on_all_ranks(hook):
        raise InputError(f"Register {type(hook).__name__} on every rank: {reason}.")


def require_whole_model(hook: HookBase) -> None:
    """Refuse a hook that needs the whole model on only some ranks, if no rank has all of it."""
    strategy = getattr(hook.trainer, "strategy", None)
    if strategy and strategy.sharded:
        require_every_rank(hook, f"under {strategy.name} no rank has the whole model")


def require_metric(hook: HookBase, name: str, known: Collection[str]) -> None:
    """Refuse to watch a metric that is not among the `known` ones."""
    if name not in known:
        raise InputError(
            f"{type(hook).__name__} watches {name}, which has not appeared."
            f"{did_you_mean(name, known)} The metrics are: {', '.join(sorted(known))}."
        )
