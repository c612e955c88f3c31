"""One pass over a sampler or a loader, which a later process can repeat up to the same point."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from .digests import digest
from .generators import DrawLog, PrivateGenerators
from .object_state import ObjectState


class RecordedPass:
    """An iterator that records all that its items depend on, and checksums of a few of them.

    Args:
        objects: the state of what is iterated over.
        private: stands in for the global generators, if the pass must not use them.
        draws_late: whether it may draw from the global generators after its first item.
        saved: the `state` of the pass that this one repeats.

    Attributes:
        calls: how many items have been asked for.
        differs: whether an item is another one than in the pass that was repeated.
    """

    def __init__(
        self,
        objects: ObjectState,
        private: PrivateGenerators | None,
        draws_late: bool,
        saved: dict[str, Any] | None = None,
    ) -> None:
        self.calls, self.differs = 0, False
        self._objects, self._private, self._draws_late = objects, private, draws_late
        self._saved = saved
        self._log = DrawLog()
        self._iterator: Iterator[Any] | None = None
        self._digests: dict[int, int] = {}
        self._failed: list[int] = []
        if saved:
            objects.restore(saved["start"])
            self._log.script = saved["draws"]
            if private and saved["private"]:
                private.load(saved["private"])
        self._start = objects.capture()
        self._private_start = private and private.states()

    @property
    def shares_generators(self) -> bool:
        """Whether it has drawn late from a global generator that something else draws from."""
        return max(self._log.entries, default=0) > 1

    def open(self, create_iterator: Callable[[], Iterator[Any]]) -> None:
        self._iterator = self._call(create_iterator)

    def catch_up(self) -> Iterator[Any]:
        """Yield the items that the saved pass had given. This changes the global generators."""
        if not (saved := self._saved):
            return
        with suppress(StopIteration):
            while self.calls < saved["calls"]:
                # A step may have caught the error of a batch, and gone on with the next.
                with suppress(*[Exception] if self.calls + 1 in saved["failed"] else []):
                    yield next(self)
        self.differs = any(self._digests.get(call) != d for call, d in saved["digests"].items())
        self._saved, self._log.script = None, {}
        if saved["now"]:
            self._objects.restore(saved["now"])

    def __iter__(self) -> "RecordedPass":
        return self

    def __next__(self) -> Any:
        if self._iterator is None:
            raise StopIteration
        self.calls += 1
        try:
            item = self._call(self._iterator.__next__)
        except StopIteration:
            self._iterator = None
            raise
        except Exception:
            self._failed.append(self.calls)
            raise
        if self.calls & (self.calls - 1) == 0:  # items 1, 2, 4, 8 and so on
            self._digests[self.calls] = digest(item)
        return item

    def _call(self, function: Callable[[], Any]) -> Any:
        if self.calls > 1 and not self._draws_late:
            return function()
        if self._private:
            return self._private.call(function)
        return self._log.call(self.calls, function)

    def state(self, calls: int | None = None) -> dict[str, Any]:
        """Return the state of the pass now, or as it was after an earlier number of `calls`."""
        objects = self._objects
        now = objects.capture()  # first, since it finds the attributes that have changed
        last = self.calls if calls is None else calls
        return {
            "calls": last,
            "start": objects.export(self._start),
            "now": objects.export(now) if calls is None else None,
            "private": self._private_start,
            "draws": {call: each for call, each in self._log.entries.items() if call <= last},
            "digests": {call: each for call, each in self._digests.items() if call <= last},
            "failed": [call for call in self._failed if call <= last],
        }


def only_randomness(state: dict[str, Any]) -> dict[str, Any]:
    """Return the part of a pass's state that still applies to data of another length."""
    start = state["start"] | {"attributes": {}}
    return state | {"calls": min(state["calls"], 1), "start": start, "now": None, "digests": {}}
