"""Validates `MODEL.ARGS`."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from engine.utils import InputError, did_you_mean


def keyword_defaults(
    *functions: Callable[..., Any], without: Collection[str] = ()
) -> dict[str, Any]:
    """The keyword arguments of `functions`, with their defaults."""
    return {
        p.name: p.default
        for function in functions
        for p in inspect.signature(function).parameters.values()
        if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) and p.name not in without
    }


def check_arguments(arguments: Mapping[str, Any], known: Mapping[str, Any], owner: str) -> None:
    """Reject unknown names and text in place of numbers, which `owner` might not notice."""
    for name, value in arguments.items():
        if name not in known:
            raise InputError(
                f"MODEL.ARGS.{name} is not a setting of {owner}.{did_you_mean(name, known)} "
                f"It takes: {', '.join(sorted(known))}."
            )
        if isinstance(known[name], int | float) and isinstance(value, str):
            raise InputError(f"MODEL.ARGS.{name} is {value!r}. Give a value like {known[name]}.")


def with_defaults(
    arguments: Mapping[str, Any], defaults: Mapping[str, Any], owner: str
) -> dict[str, Any]:
    """Validate `MODEL.ARGS` and add `defaults`. An int is a count, and a float a probability."""
    for name, value in arguments.items():
        valid, expected = {
            int: (type(value) is int and value > 0, "a whole number above 0"),
            float: (type(value) in (int, float) and 0 <= value < 1, "a number from 0 to below 1"),
            bool: (type(value) is bool, "true or false"),
        }.get(type(defaults.get(name)), (True, ""))
        if not valid:
            raise InputError(f"MODEL.ARGS.{name} is {value!r}. Use {expected}.")
    check_arguments(arguments, defaults, owner)
    return {**defaults, **arguments}
