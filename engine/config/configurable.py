"""The `configurable` decorator."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from fvcore.common.config import CfgNode


def configurable(init_func: Callable | None = None, *, from_config: Callable | None = None) -> Any:
    """Let an `__init__` or a function be called with a config in place of its arguments.

    `from_config(cfg, ...)` returns the arguments as a dict. For `@configurable` on `__init__` it
    is the class's classmethod of that name; for a function, write `@configurable(from_config=f)`.
    Keyword arguments that `from_config` does not take override what it returns.
    """
    if init_func is None:
        return configurable if from_config is None else functools.partial(_wrap, from_config)
    if from_config is not None or getattr(init_func, "__name__", None) != "__init__":
        raise TypeError(
            "Use @configurable on __init__, and @configurable(from_config=...) on a function."
        )

    @functools.wraps(init_func)
    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        translate = getattr(type(self), "from_config", None)
        if not inspect.ismethod(translate):
            error = AttributeError if translate is None else TypeError
            raise error(
                f"{type(self).__name__} is @configurable: give it a from_config classmethod."
            )
        args, kwargs = _explicit_arguments(translate, args, kwargs)
        init_func(self, *args, **kwargs)

    return initialize


def _wrap(from_config: Callable, function: Callable) -> Callable:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = _explicit_arguments(from_config, args, kwargs)
        return function(*args, **kwargs)

    call.from_config = from_config  # type: ignore[attr-defined]
    return call


def _explicit_arguments(from_config: Callable, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    """Return a call's arguments, translated by `from_config` if they include a config."""
    if not any(isinstance(value, CfgNode) for value in (*args[:1], kwargs.get("cfg"))):
        return args, kwargs
    parameters = inspect.signature(from_config).parameters
    if next(iter(parameters), None) != "cfg":
        raise TypeError(f"The first parameter of {from_config.__qualname__} must be named cfg.")
    takes_all = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters.values())
    taken = {name: value for name, value in kwargs.items() if takes_all or name in parameters}
    overrides = {name: value for name, value in kwargs.items() if name not in taken}
    return (), {**from_config(*args, **taken), **overrides}
