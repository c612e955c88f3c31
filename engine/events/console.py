"""The writer that prints progress to the console."""

import datetime
import logging
import sys
import time
from typing import Any

import torch
from tqdm import tqdm

from .storage import EventStorage, get_event_storage
from .writers import EventWriter


class CommonMetricPrinter(EventWriter):
    """Logs a line of losses, speed and ETA. On a terminal, shows a progress bar instead.

    It also prints the scalars whose names contain `[metric]`. It logs through `self.logger`.

    Args:
        max_iter: the length of training, for the ETA.
        window_size: losses are medians over this many iterations.
    """

    logger = logging.getLogger(__name__)

    def __init__(self, max_iter: int | None = None, window_size: int = 20) -> None:
        self._max_iter = max_iter
        self._window_size = window_size
        self._bar_period = 0.1 if sys.stdout.isatty() else None  # the seconds between redraws
        self._bar: Any = None
        self._previous: tuple[int, float] | None = None

    def set_length(self, max_iter: int) -> None:
        """Replace `max_iter`, before training starts."""
        self._max_iter = max_iter

    def show_bar(self, seconds: float) -> None:
        """Show the progress bar off a terminal too, and redraw it there every `seconds`."""
        self._bar_period = self._bar_period or seconds

    def after_step(self) -> None:
        """Advance the progress bar, without reading from the device."""
        if not self._bar_period:
            return
        done = get_event_storage().iter + 1
        if self._bar is None:
            self._bar = tqdm(
                total=self._max_iter,
                initial=done,
                file=sys.stdout,
                mininterval=self._bar_period,
                maxinterval=max(self._bar_period, 10),
                dynamic_ncols=True,
            )
        self._bar.update(done - self._bar.n)

    def write(self) -> None:
        storage = get_event_storage()
        repeated = self._previous is not None and self._previous[0] == storage.iter
        if repeated or storage.iter == self._max_iter:  # only an evaluation is put at max_iter
            return
        latest = storage.latest_with_smoothing_hint(self._window_size)
        losses = [f"{name}: {value:.4g}" for name, (value, _) in latest.items() if "loss" in name]
        metrics = [f"{n}: {v:.4g}" for n, (v, _) in latest.items() if "[metric]" in n]
        fields = [*self._eta(storage), f"iter: {storage.iter}", *dict.fromkeys(losses + metrics)]
        for name, style in (("time", ".4f"), ("data_time", ".4f"), ("lr", ".5g")):
            if name in latest:
                fields.append(f"{name}: {latest[name][0]:{style}}")
        if torch.cuda.is_initialized():
            fields.append(f"max_mem: {torch.cuda.max_memory_allocated() / 2**20:.0f}M")
        self.after_step()
        if self._bar is not None:
            self._bar.set_postfix_str("  ".join(losses), refresh=False)
        self.logger.info("  ".join(fields), extra={"file_only": bool(self._bar_period)})

    def rewind(self, iteration: int) -> None:
        self._previous = None

    def _eta(self, storage: EventStorage) -> list[str]:
        previous, self._previous = self._previous, (storage.iter, time.perf_counter())
        if self._max_iter is None:
            return []
        if "time" in storage.histories():
            step_seconds = storage.history("time").median(100)
        elif previous is not None:
            step_seconds = (self._previous[1] - previous[1]) / (storage.iter - previous[0])
        else:
            return []
        seconds = step_seconds * max(self._max_iter - storage.iter - 1, 0)
        storage.put_scalar("eta_seconds", seconds, smoothing_hint=False)
        return [f"eta: {datetime.timedelta(seconds=round(seconds))}"]

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
