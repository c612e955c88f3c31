"""The base classes of writers, and the JSON writer."""

import json
import math
from collections import defaultdict
from contextlib import suppress

from engine.utils import Registry
from engine.utils.current_run import announce_write
from engine.utils.errors import tolerate_errors
from engine.utils.output_file import OutputFile

from .storage import get_event_storage

WRITER_REGISTRY = Registry("writer")


class EventWriter:
    """Base class of writers, which export the new contents of the current `EventStorage`."""

    def write(self) -> None:
        raise NotImplementedError

    def rewind(self, iteration: int) -> None:
        """Called on a resume. Values for `iteration` and later will be written again."""

    def close(self) -> None:
        pass


class ScalarWriter(EventWriter):
    """Base class of writers that write each iteration once, in order.

    Attributes:
        period: the iterations between two regular writes, if they are known.
    """

    period = 0

    def __init__(self, window_size: int = 20) -> None:
        self._window_size = window_size
        self._last_written = -1

    def new_scalars(self) -> dict[int, dict[str, float]]:
        """Return the smoothed scalars that no earlier call returned, by iteration.

        `total_loss_max` covers the median's window, and all iterations since the last write. It
        also covers a whole `period`, so that the extra write of a stop changes no later one.
        """
        new: dict[int, dict[str, float]] = defaultdict(dict)
        storage = get_event_storage()
        latest = storage.latest_with_smoothing_hint(self._window_size)
        if "total_loss" in latest:
            newest = latest["total_loss"][1]
            window = max(self._window_size, self.period, newest - self._last_written)
            recent = storage.history("total_loss").recent(window)
            largest = max(filter(math.isfinite, recent), default=recent[0])
            latest.setdefault("total_loss_max", (largest, newest))
        for name, (value, iteration) in latest.items():
            if iteration > self._last_written:
                new[iteration][name] = value
        self._last_written = max(new, default=self._last_written)
        return dict(sorted(new.items()))

    def rewind(self, iteration: int) -> None:
        self._last_written = iteration - 1


class JSONWriter(ScalarWriter):
    """Appends one JSON object for each iteration to `json_file`."""

    def __init__(self, json_file: str, window_size: int = 20) -> None:
        super().__init__(window_size)
        self._file = OutputFile.at(json_file)

    def write(self) -> None:
        announce_write(self._file.path)
        records = [values | {"iteration": at} for at, values in self.new_scalars().items()]
        self._file.append("".join(json.dumps(r, sort_keys=True) + "\n" for r in records))

    def rewind(self, iteration: int) -> None:
        super().rewind(iteration)
        self._file.edit(lambda text: "".join(line + "\n" for line in _before(iteration, text)[0]))
        with tolerate_errors(f"Cannot read {self._file.path}", Exception):
            # The checkpoint may have values that a kill kept from being written.
            self._last_written = _before(iteration, self._file.read())[1]

    def close(self) -> None:
        self._file.close()


def _before(iteration: int, text: str) -> tuple[list[str], int]:
    """Return the lines up to the last whole one before `iteration`, and that line's iteration."""
    lines = text.splitlines()
    while lines:
        with suppress(ValueError, KeyError, TypeError):
            if (last := int(json.loads(lines[-1])["iteration"])) < iteration:
                return lines, last
        lines.pop()
    return [], -1
