"""A hook that calls plain functions."""

from collections.abc import Callable
from typing import Any

from engine.loop.hook_base import EVENTS, HOOK_REGISTRY, HookBase
from engine.utils import InputError, did_you_mean


@HOOK_REGISTRY.register()
class CallbackHook(HookBase):
    """Calls a function with the trainer at each given event: `CallbackHook(after_step=f)`."""

    def __init__(self, **callbacks: Callable[[Any], object] | None) -> None:
        for event, callback in callbacks.items():
            if event not in EVENTS:
                raise InputError(f"There is no event {event}.{did_you_mean(event, EVENTS)}")
            if callback is not None:
                setattr(self, event, lambda *_, callback=callback: callback(self.trainer))
