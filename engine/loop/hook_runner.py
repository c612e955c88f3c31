"""Running hooks in order, timing them, and saying which one failed."""

import difflib
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from tabulate import tabulate

from engine import comm
from engine.utils import InputError

from .hook_base import EVENTS, HookBase

logger = logging.getLogger(__name__)

# What other frameworks call our events.
_FOREIGN_NAMES = {
    "before_train": ("before_run", "on_train_start", "on_train_begin", "on_fit_start"),
    "before_epoch": ("before_train_epoch", "on_epoch_start", "on_train_epoch_start"),
    "before_step": ("before_iter", "before_train_iter", "on_train_batch_start"),
    "after_backward": ("on_after_backward",),
    "after_step": ("after_iter", "after_train_iter", "on_step_end", "on_train_batch_end"),
    "after_epoch": ("after_train_epoch", "on_epoch_end", "on_train_epoch_end"),
    "after_train": ("after_run", "on_train_end", "on_fit_end"),
}


def keyed(hooks: Iterable[HookBase]) -> dict[str, HookBase]:
    """The hooks in running order, under their class's name, numbered from the second on."""
    seen: Counter[str] = Counter()
    by_key = {}
    for hook in hooks:
        name = type(hook).__name__
        seen[name] += 1
        by_key[name if seen[name] == 1 else f"{name}#{seen[name]}"] = hook
    return dict(sorted(by_key.items(), key=lambda item: item[1].priority))


def check_hook(hook: object) -> None:
    """Refuse what is no hook, and point out methods that were probably meant as events."""
    if not isinstance(hook, HookBase):
        wanted = "an instance of it" if isinstance(hook, type) else "a subclass of HookBase"
        raise InputError(f"{hook!r} is not a hook. Register {wanted}.")
    kind = type(hook)
    for name in dir(kind):
        if name[0] == "_" or hasattr(HookBase, name) or not callable(getattr(kind, name, None)):
            continue
        near = [event for event, names in _FOREIGN_NAMES.items() if name in names]
        near += difflib.get_close_matches(name.lower(), [*EVENTS, "state_dict"], 1, cutoff=0.85)
        if near:
            logger.warning("%s.%s is never called. Did you mean %s?", kind.__name__, name, near[0])
    if _overrides(hook, "state_dict") and not _overrides(hook, "load_state_dict"):
        raise InputError(f"{kind.__name__} has state_dict, so it needs load_state_dict too.")


def _overrides(hook: HookBase, name: str) -> bool:
    return getattr(getattr(hook, name), "__func__", None) is not getattr(HookBase, name)


@dataclass(slots=True)
class Call:
    """One hook's method for one event."""

    key: str
    event: str
    method: Callable[..., None]
    seconds: float = 0.0


class HookRunner:
    """The calls for each event, worked out in advance so that a step pays only for real ones."""

    def __init__(self) -> None:
        self.hooks: dict[str, HookBase] = {}
        self.calls: dict[str, list[Call]] = {}
        self.running = ""  # the key of the hook that was last called
        self._made: dict[tuple[int, str], Call] = {}
        self._everywhere: set[int] = set()
        self._began = perf_counter()
        self.arrange([])

    def arrange(self, hooks: Iterable[HookBase]) -> None:
        """Work out the calls for `hooks`."""
        self.hooks = keyed(hooks)
        self.calls = {event: self._calls_for(event) for event in (*EVENTS, "secure_progress")}
        self.calls["after_epoch"] = self._calls_for("after_step", "after_epoch")

    def _calls_for(self, *events: str) -> list[Call]:
        return [
            self._made.setdefault((id(hook), event), Call(key, event, getattr(hook, event)))
            for key, hook in self.hooks.items()
            for event in events
            if _overrides(hook, event)
        ]

    def calls_from(self, key: str, event: str) -> list[Call]:
        """The calls for `event`, leaving out the hooks that run before the one called `key`."""
        if not key:
            return self.calls[event]
        keys = list(self.hooks)
        later = keys[keys.index(key) :] if key in keys else []
        return [call for call in self.calls[event] if call.key in later]

    def begin(self, hooks: Iterable[HookBase]) -> set[int]:
        """Learn which of `hooks` every rank has. Returns the `loss_period`s of all ranks' hooks."""
        self._made, self._began = {}, perf_counter()
        self.arrange(hooks)
        logger.info("Hooks, in order: %s", ", ".join(self.hooks) or "none")
        own = {key: hook.loss_period for key, hook in self.hooks.items()}
        by_rank = comm.all_gather(own)
        shared = set(own).intersection(*by_rank)
        self._everywhere = {id(self.hooks[key]) for key in shared}
        return {period for periods in by_rank for period in periods.values() if period}

    def is_everywhere(self, hook: HookBase) -> bool:
        return id(hook) in self._everywhere or comm.get_world_size() == 1

    def run(self, calls: Iterable[Call], *args: Any) -> None:
        """Make `calls`. An error gets a note of the hook and the event."""
        started = perf_counter()
        for call in calls:
            self.running = call.key
            try:
                call.method(*args)
            except Exception as error:
                note = f"(in the hook {call.key}, during {call.event})"
                error.__notes__ = [*getattr(error, "__notes__", ()), note]
                raise
            now = perf_counter()
            call.seconds += now - started
            started = now

    def run_despite_errors(self, calls: Iterable[Call], *args: Any) -> None:
        """Make `calls` after a failure, which further errors must neither hide nor prolong."""
        for call in calls:
            try:
                self.run([call], *args)
            except Exception as error:
                logger.warning("%s.%s failed too: %s", call.key, call.event, error)

    def log_times(self) -> None:
        """Log the time that each hook has taken since `begin`."""
        total = perf_counter() - self._began
        spent = dict.fromkeys(self.hooks, 0.0)
        for call in self._made.values():
            spent[call.key] = spent.get(call.key, 0.0) + call.seconds
        if rows := [(key, seconds, seconds / total) for key, seconds in spent.items()]:
            table = tabulate(rows, ["hook", "seconds", "share"], floatfmt=("", ".3f", ".1%"))
            logger.info("Time in hooks:\n%s", table)
