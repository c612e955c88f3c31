"""Finding the hooks that every rank has. Only those may start collectives."""

import functools
import inspect
import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from engine import comm
from engine.utils import InputError

from .hook_base import HookBase
from .period import Period

logger = logging.getLogger(__name__)


class _Signature(NamedTuple):
    name: str
    declared: bool
    periods: tuple[Period, ...]
    settings: str


def match_hooks(hooks: Mapping[str, HookBase], settings: Mapping[int, str]) -> dict[str, str]:
    """Match this rank's `hooks` with those of the other ranks. All ranks must call this.

    Hooks of one class with equal settings are matched first. A setting such as a path may differ
    between ranks, so the remaining hooks are then matched by class and period, in order.

    Args:
        settings: the result of `describe_settings` for each hook, by its `id`.

    Returns:
        For the key of each hook that all ranks have, that hook's key on rank 0.
    """
    own = {
        key: _signature(hook, settings[id(hook)])
        for key, hook in hooks.items()
        if hook.runs_on_all_ranks is not False
    }
    unmatched = [dict(signatures) for signatures in comm.all_gather(own)]
    _warn_if_ambiguous(unmatched)
    matched = {}
    for compare_settings in (True, False):
        by_rank = [_group(signatures, compare_settings) for signatures in unmatched]
        for signature in by_rank[0]:
            candidates = [groups.get(signature, []) for groups in by_rank]
            for keys in zip(*candidates, strict=False):
                matched[keys[comm.get_rank()]] = keys[0]
                for signatures, key in zip(unmatched, keys, strict=True):
                    del signatures[key]
    for rank, signatures in enumerate(unmatched):
        if declared := [key for key, signature in signatures.items() if signature.declared]:
            raise InputError(
                f"The hook {declared[0]} on rank {rank} has runs_on_all_ranks = True, but another "
                "rank has no such hook. Register it on every rank, with the same period."
            )
    return matched


def _warn_if_ambiguous(signatures_by_rank: list[dict[str, _Signature]]) -> None:
    by_rank = [_group(signatures, compare_settings=False) for signatures in signatures_by_rank]
    for signature in by_rank[0]:
        counts = [len(groups.get(signature, [])) for groups in by_rank]
        if 0 < min(counts) < max(counts):
            logger.warning(
                "The ranks have different numbers of %s hooks with the same period, so they are "
                "matched by their other settings. Set runs_on_all_ranks = False on the extra ones.",
                signature.name,
            )


def _group(
    signatures: Mapping[str, _Signature], compare_settings: bool
) -> dict[_Signature, list[str]]:
    groups = defaultdict(list)
    for key, signature in signatures.items():
        groups[signature if compare_settings else signature._replace(settings="")].append(key)
    return groups


def _signature(hook: HookBase, settings: str) -> _Signature:
    periods = tuple(value for value in vars(hook).values() if isinstance(value, Period))
    return _Signature(type(hook).__name__, bool(hook.runs_on_all_ranks), periods, settings)


def describe_settings(hook: HookBase) -> str:
    """Describe a hook's attributes. Call this before a loaded state or training changes them."""
    return ", ".join(_describe(v, depth=3) for name, v in vars(hook).items() if name != "trainer")


def _describe(value: object, depth: int) -> str:
    """Describe a setting, with the values bound to a function, in the same way in every process."""
    # A bool is left out, since it often says whether this is rank 0.
    if isinstance(value, str | int | float | None) and not isinstance(value, bool):
        return repr(value)
    name, bound = type(value).__name__, []
    if isinstance(value, functools.partial):
        bound = [value.func, *value.args, *value.keywords.values()]
    elif inspect.ismethod(value):
        bound = [value.__func__, *getattr(value.__self__, "__dict__", {}).values()]
    elif inspect.isfunction(value):
        name = f"{value.__qualname__}:{value.__code__.co_firstlineno}"
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the variable is not assigned yet
                bound.append(cell.cell_contents)
        bound += value.__defaults__ or ()
    return f"{name}({', '.join(_describe(each, depth - 1) for each in bound if depth)})"
