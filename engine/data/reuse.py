"""Lets a trainer list a folder or read a file once, although its parts are built separately."""

import functools
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, TypeVar, cast

_Result = TypeVar("_Result")
_Method = TypeVar("_Method", bound=Callable[..., Any])

# Global because the catalog's functions and a model's `build_*` methods are not given the trainer.
_results: ContextVar[dict[Hashable, Any] | None] = ContextVar("results", default=None)


def once_per_trainer(function: Callable[..., _Result], *args: Hashable) -> _Result:
    """Return `function(*args)`, which a `DefaultTrainer` computes only once on each rank.

    The result is shared by the trainer's construction, training and evaluations, or within one
    call of `DefaultTrainer.evaluate`, so do not change it. Anywhere else it is computed each time.
    """
    results = _results.get()
    if results is None:
        return function(*args)
    if (function, args) not in results:
        results[function, args] = function(*args)
    return results[function, args]


def reusing_data(method: _Method) -> _Method:
    """Enable `once_per_trainer` in a method. An instance keeps the results; a class does not."""

    @functools.wraps(method)
    def wrapper(owner: Any, *args: Any, **kwargs: Any) -> Any:
        results = {} if isinstance(owner, type) else vars(owner).setdefault("_reused_data", {})
        token = _results.set(results)
        try:
            return method(owner, *args, **kwargs)
        finally:
            _results.reset(token)

    return cast(_Method, wrapper)
