"""Calling the hooks in order, timing them, and naming the one that failed."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from tabulate import tabulate

from engine import comm
from engine.utils.notes import add_note

from .hook_base import EVENTS, HookBase, overrides
from .hook_matching import describe_settings, match_hooks

logger = logging.getLogger(__name__)


def by_key(hooks: Iterable[HookBase]) -> dict[str, HookBase]:
    """Return the hooks in running order, under keys such as `EvalHook` and `EvalHook#2`."""
    seen: Counter[str] = Counter()
    keyed = {}
    for hook in hooks:
        name = type(hook).__name__
        seen[name] += 1
        keyed[name if seen[name] == 1 else f"{name}#{seen[name]}"] = hook
    return dict(sorted(keyed.items(), key=lambda item: item[1].priority))


@dataclass(slots=True)
class Call:
    """One hook's method for one event, and the time spent in it."""

    key: str
    event: str
    method: Callable[..., None]
    seconds: float = 0.0


class HookDispatcher:
    """Lists each event's calls in advance, so that a step pays only for overridden methods.

    Attributes:
        hooks: the hooks by key, in running order.
        calls: the calls by event. `after_step_and_epoch` has both calls of each hook in turn.
        running: the key of the hook that was called last.
        keys_on_rank_0: from `start` on, rank 0's key for each hook that all ranks have.
    """

    def __init__(self) -> None:
        self.hooks: dict[str, HookBase] = {}
        self.calls: dict[str, list[Call]] = {}
        self.running = ""
        self.keys_on_rank_0: dict[str, str] = {}
        self._all_calls: dict[tuple[int, str], Call] = {}
        self._lent: dict[str, float] = {}  # by hook, the seconds of the saves that it asked for
        self._settings: dict[int, str] = {}
        self._started_at = perf_counter()
        self.set_hooks([])

    def set_hooks(self, hooks: Iterable[HookBase]) -> None:
        self.hooks = by_key(hooks)
        self._settings = {id(h): describe_settings(h) for h in self.hooks.values()} | self._settings
        self.calls = {event: self._calls_for(event) for event in (*EVENTS, "secure_progress")}
        self.calls["after_step_and_epoch"] = self._calls_for("after_step", "after_epoch")

    def _calls_for(self, *events: str) -> list[Call]:
        return [
            self._all_calls.setdefault((id(hook), event), Call(key, event, getattr(hook, event)))
            for key, hook in self.hooks.items()
            for event in events
            if overrides(hook, event)
        ]

    def start(self, hooks: list[HookBase], trainer: object) -> None:
        """Reset the timers, and match `hooks` across the ranks. All ranks must call this."""
        self._all_calls, self._lent, self._started_at = {}, {}, perf_counter()
        self.set_hooks(hooks)
        logger.info("Hooks, in order: %s", ", ".join(self.hooks) or "none")
        self.keys_on_rank_0 = match_hooks(self.hooks, self._settings)
        if comm.get_world_size() > 1:
            self._add_stand_ins(hooks, trainer)

    def _add_stand_ins(self, hooks: list[HookBase], trainer: object) -> None:
        """Insert into `hooks`, in rank 0's order, the stand-ins for hooks that it has alone."""
        shared = {theirs: self.hooks[own] for own, theirs in self.keys_on_rank_0.items()}
        keys = {id(hook): key for key, hook in self.hooks.items()}
        in_order = [(keys[id(hook)], hook) for hook in hooks if comm.is_main_process()]
        offers = [(key, key not in shared and hook._stand_in()) for key, hook in in_order]
        place = 0
        for key, stand_in in comm.broadcast(offers):
            if stand_in and comm.is_main_process():
                shared[key] = self.hooks[key]
            elif stand_in:
                shared[key], stand_in.trainer = stand_in, trainer
                hooks.insert(place, stand_in)
            if key in shared:
                place = [id(hook) for hook in hooks].index(id(shared[key])) + 1
        self.set_hooks(hooks)
        keys = {id(hook): key for key, hook in self.hooks.items()}
        self.keys_on_rank_0 = {keys[id(hook)]: key for key, hook in shared.items()}

    def on_all_ranks(self, hook: HookBase) -> bool:
        shared = (self.hooks.get(key) for key in self.keys_on_rank_0)
        return comm.get_world_size() == 1 or any(hook is each for each in shared)

    def dispatch(self, event: str, *args: Any) -> None:
        """Call every hook's method for `event`."""
        self.run(self.calls[event], *args)

    def dispatch_nested(self, event: str) -> None:
        """Like `dispatch`, from within a hook, whose own time then leaves out these calls."""
        caller, started = self.running, perf_counter()
        self.dispatch(event)
        self._lent[caller] = self._lent.get(caller, 0.0) + perf_counter() - started

    def dispatch_from(self, key_on_rank_0: str, event: str) -> None:
        """Like `dispatch`, but skip the hooks that run before the one with this key."""
        own_keys = {theirs: own for own, theirs in self.keys_on_rank_0.items()}
        first, keys = own_keys.get(key_on_rank_0, key_on_rank_0), list(self.hooks)
        remaining = keys[keys.index(first) :] if first in keys else []
        self.run(call for call in self.calls[event] if call.key in remaining)

    def run(self, calls: Iterable[Call], *args: Any) -> None:
        """Make `calls`. An exception gets a note that names the hook and the event."""
        started = perf_counter()
        for call in calls:
            self.running = call.key
            try:
                call.method(*args)
            except Exception as error:
                add_note(error, f"(in the hook {call.key}, during {call.event})")
                raise
            now = perf_counter()
            call.seconds += now - started
            started = now

    def run_despite_errors(self, calls: Iterable[Call], *args: Any) -> list[Exception]:
        """Make all `calls` after a failure. Their own errors are logged and returned."""
        errors = []
        for call in calls:
            try:
                self.run([call], *args)
            except Exception as error:
                logger.warning("%s.%s failed too: %s", call.key, call.event, error)
                errors.append(error)
        return errors

    def seconds_by_hook(self) -> dict[str, float]:
        """Return the time that each hook has taken since `start`, by key."""
        spent = {key: -self._lent.get(key, 0.0) for key in self.hooks}
        for call in self._all_calls.values():
            spent[call.key] = spent.get(call.key, 0.0) + call.seconds
        return {key: max(0.0, seconds) for key, seconds in spent.items()}

    def log_times(self) -> None:
        """Log the time that each hook has taken since `start`."""
        total, spent = perf_counter() - self._started_at, self.seconds_by_hook()
        if rows := [(key, seconds, seconds / total) for key, seconds in spent.items()]:
            table = tabulate(rows, ["hook", "seconds", "share"], floatfmt=("", ".3f", ".1%"))
            logger.info("Time in hooks:\n%s", table)
