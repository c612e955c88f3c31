"""Keeping a new model off its device, for strategies under which it need not fit there."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_on_host = ContextVar("on_host", default=False)


@contextmanager
def built_on_host() -> Iterator[None]:
    """Within the block, `build_model` leaves the model where its constructor put it."""
    token = _on_host.set(True)
    try:
        yield
    finally:
        _on_host.reset(token)


def is_built_on_host() -> bool:
    """Whether this is within `built_on_host`."""
    return _on_host.get()
