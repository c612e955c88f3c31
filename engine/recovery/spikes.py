"""Telling a spike from the usual scatter of the loss and of the gradient norm."""

import math
from typing import Any

import torch

_WINDOW = 100
_MIN_STEPS = 20
_NORMAL_90TH_PERCENTILE = 1.2816
# Deviations in medians. With too few steps to measure one, only a gross spike counts.
_LEAST_OF_LOSS, _LEAST_OF_NORM, _EARLY_DEVIATION = 0.05, 0.25, 10.0


class RecentValues:
    """The loss and the gradient norm of the last 100 good steps. It never reads the device.

    The deviation comes from the distance between the median and the 90th percentile. A few
    outliers do not change it, and it grows with the long upper tail that losses and norms have.
    """

    def __init__(self) -> None:
        self._rows = torch.full((_WINDOW, 2), math.nan, dtype=torch.float32)  # NaN is not filled

    def check(self, values: torch.Tensor, sigmas: float) -> torch.Tensor:
        """Return whether one of the two `values` is over `sigmas` deviations above its median.

        Otherwise they are added, if they are finite.
        """
        rows = self._rows.to(values.device)
        ordered, count = rows.sort(0).values, rows[:, 0].isfinite().sum()  # NaN sorts last
        last = (count - 1).clamp(min=0)
        median, high = ordered.index_select(0, torch.stack([last // 2, last * 9 // 10]))
        size = median.abs()
        least = torch.stack([size[0] * _LEAST_OF_LOSS, size[1] * _LEAST_OF_NORM])
        measured = ((high - median) / _NORMAL_90TH_PERCENTILE).maximum(least)
        guessed = size.clamp(min=1) * _EARLY_DEVIATION  # a first loss or norm may be nearly 0
        deviation = torch.where(count < _MIN_STEPS, guessed, measured)
        is_spike = (values > median + sigmas * deviation).any()
        is_added = values.isfinite().all() & ~is_spike
        self._rows = torch.where(is_added, torch.cat([rows[1:], values[None]]), rows)
        return is_spike

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows.cpu()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rows = state["rows"]
