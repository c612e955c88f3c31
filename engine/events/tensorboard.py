"""The writer for TensorBoard."""

import functools
import math
import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from engine.utils import import_extra
from engine.utils.errors import tolerate_errors
from engine.utils.output_file import MAX_PENDING

from .storage import get_event_storage
from .writers import ScalarWriter

_SEND_SECONDS = 1.0
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 900.0


class TensorboardXWriter(ScalarWriter):
    """Writes scalars, images and histograms for TensorBoard. `kwargs` go to `SummaryWriter`.

    If its file cannot be written, it warns once, and later continues in a new file.
    """

    def __init__(self, log_dir: str, window_size: int = 20, **kwargs: Any) -> None:
        super().__init__(window_size)
        self._tensorboard = import_extra("torch.utils.tensorboard", "tensorboard")
        # Where TensorFlow is installed, TensorBoard writes through it and raises its errors.
        self._errors = OSError, import_extra("tensorboard.compat", "tensorboard").tf.errors.OpError
        self._arguments = {"log_dir": os.fspath(log_dir), **kwargs}
        self._pending: deque[tuple[int, dict[str, float], float]] = deque(maxlen=MAX_PENDING)
        self._sent_at = self._retry_at = -math.inf
        self._pause = FIRST_RETRY_SECONDS

    @functools.cached_property
    def _writer(self) -> Any:
        _silence_tensorboard_thread()
        writer = self._tensorboard.SummaryWriter(**self._arguments)
        self._arguments.pop("purge_step", None)  # a second file must not hide the first
        return writer

    def write(self) -> None:
        self._pending += [(at, values, time.time()) for at, values in self.new_scalars().items()]
        if time.monotonic() < self._retry_at:
            return
        storage = get_event_storage()
        with self._replacing_failed_writer():
            # Send in batches: each call wakes TensorBoard's thread, which competes for the GIL.
            if time.monotonic() - self._sent_at > _SEND_SECONDS:
                self._send_scalars()
            for name, image, iteration in storage.images:
                self._writer.add_image(name, image, iteration)
            for histogram in storage.histograms:
                self._writer.add_histogram_raw(**histogram)
            storage.clear_images()
            storage.clear_histograms()

    def _send_scalars(self) -> None:
        self._sent_at = time.monotonic()
        while self._pending:
            iteration, values, when = self._pending[0]
            # One event per iteration, because each costs a file open and a checksum in Python.
            scalars = [{"tag": name, "simple_value": value} for name, value in values.items()]
            self._writer.file_writer.add_summary({"value": scalars}, iteration, when)
            self._pending.popleft()

    @contextmanager
    def _replacing_failed_writer(self) -> Iterator[None]:
        """An error ends TensorBoard's thread for good, and each later call raises it again."""
        folder = self._arguments["log_dir"]
        with tolerate_errors(f"Cannot write TensorBoard's file in {folder}", self._errors):
            try:
                yield
            except self._errors:
                vars(self).pop("_writer", None)
                self._retry_at = time.monotonic() + self._pause
                self._pause = min(2 * self._pause, LONGEST_RETRY_SECONDS)  # each try makes a file
                raise

    def rewind(self, iteration: int) -> None:
        super().rewind(iteration)
        if "_writer" in vars(self):  # only a new file can hide the later points
            self.close()
        self._arguments["purge_step"] = iteration

    def close(self) -> None:
        with self._replacing_failed_writer():
            self._send_scalars()
            if "_writer" in vars(self):
                vars(self).pop("_writer").close()


def _silence_tensorboard_thread() -> None:
    """Keep the thread from printing a traceback. The writer gets the same error, and warns."""
    if getattr(threading.excepthook, "func", None) is not _on_thread_error:
        threading.excepthook = functools.partial(_on_thread_error, threading.excepthook)


def _on_thread_error(previous_hook: Any, failure: threading.ExceptHookArgs) -> None:
    if not type(failure.thread).__module__.startswith("tensorboard."):
        previous_hook(failure)
