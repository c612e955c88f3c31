"""The base classes of writers, and the JSON and TensorBoard writers."""

import json
import math
import os
import time
from collections import defaultdict
from functools import cached_property
from typing import Any

from engine.utils import Registry, import_extra
from engine.utils.current_run import announce_write
from engine.utils.errors import RunError
from engine.utils.file_io import AppendOnlyFile, write_text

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
    """Base class of writers that write each iteration once, in order."""

    def __init__(self, window_size: int = 20) -> None:
        self._window_size = window_size
        self._last_written = -1

    def new_scalars(self) -> dict[int, dict[str, float]]:
        """Return the smoothed scalars that no earlier call returned, by iteration."""
        new: dict[int, dict[str, float]] = defaultdict(dict)
        latest = get_event_storage().latest_with_smoothing_hint(self._window_size)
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
        self._file = AppendOnlyFile(json_file)

    def write(self) -> None:
        announce_write(self._file.path)
        records = [values | {"iteration": at} for at, values in self.new_scalars().items()]
        try:
            self._file.write("".join(json.dumps(r, sort_keys=True) + "\n" for r in records))
        except OSError as error:
            raise RunError(f"Cannot write {self._file.path}: {error.strerror or error}.") from error

    def rewind(self, iteration: int) -> None:
        announce_write(self._file.path)
        lines = self._file.read().splitlines()
        length, self._last_written = len(lines), -1
        while lines:
            last = _iteration_of(lines[-1])
            if last is not None and last < iteration:
                self._last_written = last
                break
            lines.pop()
        if length:  # even with no line dropped, a kill may have cut off the last line's end
            self._file.close()
            write_text(self._file.path, "".join(line + "\n" for line in lines))

    def close(self) -> None:
        self._file.close()


def _iteration_of(line: str) -> int | None:
    try:
        return int(json.loads(line)["iteration"])
    except (ValueError, KeyError, TypeError):
        return None


class TensorboardXWriter(ScalarWriter):
    """Writes scalars, images and histograms for TensorBoard. `kwargs` go to `SummaryWriter`."""

    def __init__(self, log_dir: str, window_size: int = 20, **kwargs: Any) -> None:
        super().__init__(window_size)
        self._tensorboard = import_extra("torch.utils.tensorboard", "tensorboard")
        self._arguments = {"log_dir": os.fspath(log_dir), **kwargs}
        self._pending: list[tuple[int, dict[str, float], float]] = []
        self._sent_at = -math.inf

    @cached_property
    def _writer(self) -> Any:
        return self._tensorboard.SummaryWriter(**self._arguments)

    def write(self) -> None:
        self._pending += [(at, values, time.time()) for at, values in self.new_scalars().items()]
        # Send in batches: each call wakes TensorBoard's thread, which competes for the GIL.
        if time.monotonic() - self._sent_at > 0.1:
            self._send_scalars()
        storage = get_event_storage()
        for name, image, iteration in storage.images:
            self._writer.add_image(name, image, iteration)
        for histogram in storage.histograms:
            self._writer.add_histogram_raw(**histogram)
        storage.clear_images()
        storage.clear_histograms()

    def _send_scalars(self) -> None:
        pending, self._pending, self._sent_at = self._pending, [], time.monotonic()
        for iteration, values, when in pending:
            # One event per iteration, because each costs a file open and a checksum in Python.
            scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
            self._writer.file_writer.add_summary({"value": scalars}, iteration, when)

    def rewind(self, iteration: int) -> None:
        super().rewind(iteration)
        self._arguments["purge_step"] = iteration

    def close(self) -> None:
        self._send_scalars()
        if "_writer" in vars(self):
            vars(self).pop("_writer").close()
