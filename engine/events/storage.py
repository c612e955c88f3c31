"""`EventStorage`, which holds the metrics of the trainer, the model and hooks for the writers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from engine.utils import report_progress

from .history import History
from .step_losses import StepLosses

# A rank without a writer never clears its images and histograms, so their number is capped.
_MAX_IMAGES = 256
_MAX_HISTOGRAMS = 2048

# Global because `get_event_storage()` takes no argument.
_storages: list["EventStorage"] = []


class _Deferred(NamedTuple):
    name: str
    iteration: int
    read: Callable[[], float]
    is_ready: Callable[[], bool]


class _Histories(dict[str, History]):
    """Creates a history on its first use, with room for as many values as `kept` has for it."""

    def __init__(self) -> None:
        self.kept: dict[str, int] = {}

    def __missing__(self, name: str) -> History:
        history = self[name] = History()
        history.keep(self.kept.get(name, 0))
        return history


def get_event_storage() -> "EventStorage":
    """Return the storage of the innermost `with EventStorage():`, such as the running trainer's."""
    if not _storages:
        raise RuntimeError("There is no event storage outside training or `with EventStorage():`.")
    return _storages[-1]


def has_event_storage() -> bool:
    """Return whether `get_event_storage` would succeed."""
    return bool(_storages)


def _as_list(name: str) -> property:
    """Return a property that reads the deque `name` as a list, and replaces its items when set."""

    def replace(storage: "EventStorage", items: Iterable[Any]) -> None:
        setattr(storage, name, deque(items, getattr(storage, name).maxlen))

    return property(lambda storage: list(getattr(storage, name)), replace)


class EventStorage:
    """Scalars, images and histograms by iteration. Reading never starts a collective.

    Attributes:
        iter: the iteration under which values are put.
        losses: the steps' losses, which stay on the device until they are read or shared.
    """

    # Hooks and writers made for Detectron2 use these names.
    _iter = property(lambda self: self.iter, lambda self, value: setattr(self, "iter", value))
    _history = property(lambda self: self.histories())
    _latest_scalars = property(lambda self: self.latest())
    _smoothing_hints = property(lambda self: self.smoothing_hints())
    _vis_data = _as_list("images")
    _histograms = _as_list("histograms")

    def __init__(self, start_iter: int = 0) -> None:
        self.iter = start_iter
        self.write_requested_at = -1
        self.images: deque[tuple[str, Any, int]] = deque(maxlen=_MAX_IMAGES)
        self.histograms: deque[dict[str, Any]] = deque(maxlen=_MAX_HISTOGRAMS)
        self._histories = _Histories()
        self.losses = StepLosses(self._histories.__getitem__)
        self._deferred: deque[_Deferred] = deque()
        self._prefix = ""

    def put_scalar(
        self, name: str, value: Any, smoothing_hint: bool = True, cur_iter: int | None = None
    ) -> None:
        """Record a number. With `smoothing_hint`, writers show its recent median."""
        if type(value) is not float:
            value = float(value.detach() if isinstance(value, torch.Tensor) else value)
        history = self._histories[self._prefix + name]
        history.smoothing_hint = smoothing_hint
        history.update(value, self.iter if cur_iter is None else cur_iter)

    def put_scalars(
        self, *, smoothing_hint: bool = True, cur_iter: int | None = None, **kwargs: Any
    ) -> None:
        """Record several numbers, by keyword."""
        for name, value in kwargs.items():
            self.put_scalar(name, value, smoothing_hint, cur_iter)

    def put_deferred(
        self, name: str, read: Callable[[], float], is_ready: Callable[[], bool]
    ) -> None:
        """Record a number for this iteration that the device has not yet computed.

        `read` may wait for the device, so it is called when `is_ready()` or the value is needed.
        """
        self._deferred.append(_Deferred(self._prefix + name, self.iter, read, is_ready))
        self._read_deferred(wait=False)

    def _read_deferred(self, wait: bool) -> None:
        while self._deferred and (wait or self._deferred[0].is_ready()):
            name, iteration, read, _ = self._deferred.popleft()
            self._histories[name].update(read(), iteration)

    def _read_device(self) -> None:
        self.losses.show()
        self._read_deferred(wait=True)

    def put_image(self, img_name: str, img_tensor: Any) -> None:
        """Record a `[channels, height, width]` image, of bytes or of floats in [0, 1]."""
        image = torch.as_tensor(img_tensor).detach().cpu().clone()
        self.images.append((img_name, image, self.iter))

    def put_histogram(self, hist_name: str, hist_tensor: torch.Tensor, bins: int = 1000) -> None:
        """Record a histogram of the finite values of a tensor."""
        values = hist_tensor.detach().cpu().double().flatten()
        values = values[values.isfinite()]
        if not values.numel():
            return
        counts, edges = torch.histogram(values, bins)
        self.histograms.append(
            {
                "tag": hist_name,
                "min": values.min().item(),
                "max": values.max().item(),
                "num": values.numel(),
                "sum": values.sum().item(),
                "sum_squares": values.square().sum().item(),
                "bucket_limits": edges[1:].numpy(),
                "bucket_counts": counts.numpy(),
                "global_step": self.iter,
            }
        )

    def request_write(self) -> None:
        """Run the writers at the end of this step, so that its values are written."""
        self.write_requested_at = self.iter

    def clear_images(self) -> None:
        self.images.clear()

    def clear_histograms(self) -> None:
        self.histograms.clear()

    def histories(self) -> dict[str, History]:
        """Return the history of every scalar, by name."""
        self._read_device()
        return {name: history for name, history in self._histories.items() if history}

    def history(self, name: str) -> History:
        """Return the history of one scalar. Raises `KeyError` if it has no values."""
        self._read_device()
        if not self._histories.get(name):
            raise KeyError(f"No metric is named {name}. There are: {', '.join(self.histories())}.")
        return self._histories[name]

    def peek(self, name: str) -> tuple[float, int] | None:
        """Return the latest value and its iteration, without reading losses from the device."""
        history = self._histories.get(name)
        return history.last(1)[0] if history else None

    def latest(self) -> dict[str, tuple[float, int]]:
        """Return each scalar's latest value and its iteration."""
        return {name: history.last(1)[0] for name, history in self.histories().items()}

    def latest_with_smoothing_hint(self, window_size: int = 20) -> dict[str, tuple[float, int]]:
        """Like `latest`, with the median over `window_size` iterations where that was hinted."""
        return {name: history.smoothed(window_size) for name, history in self.histories().items()}

    def count_samples(self, name: str, window_size: int = 20) -> int:
        """Count the values of `name` within `window_size` iterations of its latest."""
        return len(self.history(name).recent(window_size))

    def smoothing_hints(self) -> dict[str, bool]:
        return {name: history.smoothing_hint for name, history in self.histories().items()}

    def keep_history(self, name: str, count: int) -> None:
        """Keep at least the last `count` values of `name`."""
        self._histories.kept[name] = max(count, self._histories.kept.get(name, 0))
        if name in self._histories:  # creating it here would change the order in the console
            self._histories[name].keep(count)

    def restore_history(self, name: str, state: dict[str, Any], start_iter: int) -> None:
        """Restore the part of a saved history that is before `start_iter`."""
        self._histories[name].load_state_dict(state)
        self._histories[name].forget_from(start_iter)

    def step(self) -> None:
        """Advance to the next iteration. Only a loop without a trainer needs to call this."""
        self.iter += 1
        report_progress()

    @property
    def iteration(self) -> int:
        return self.iter

    @contextmanager
    def name_scope(self, name: str) -> Iterator[None]:
        """Prefix the names of scalars recorded in the block with `name/`."""
        outer, self._prefix = self._prefix, name.rstrip("/") + "/"
        try:
            yield
        finally:
            self._prefix = outer

    def __enter__(self) -> "EventStorage":
        _storages.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _storages.remove(self)
