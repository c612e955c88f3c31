"""Telling a spike from the usual scatter of the loss and of the gradient norm."""

import math
from typing import Any

import torch

WINDOW = 100
MIN_STEPS = 20
_NORMAL_90TH_PERCENTILE = 1.2816
_MIN_DEVIATION = 0.01  # of the median, so that a rise from a nearly constant value is no spike


class RecentValues:
    """The loss and the gradient norm of the last `WINDOW` good steps. It never reads the device.

    The deviation comes from the distance between the median and the 90th percentile. A few
    outliers do not change it, and it grows with the long upper tail that losses and norms have.
    """

    def __init__(self) -> None:
        self._rows = torch.full((WINDOW, 2), math.nan)  # NaN is a row that is not filled yet

    def is_spike(self, values: torch.Tensor, sigmas: float) -> torch.Tensor:
        """Return whether one of the two `values` is over `sigmas` deviations above its median."""
        rows = self._rows = self._rows.to(values.device)
        median, high = rows.nanquantile(0.5, 0), rows.nanquantile(0.9, 0)
        deviation = ((high - median) / _NORMAL_90TH_PERCENTILE).maximum(
            median.abs() * _MIN_DEVIATION
        )
        return (values > median + sigmas * deviation).any() & rows[-MIN_STEPS, 0].isfinite()

    def add(self, values: torch.Tensor, unless: torch.Tensor) -> None:
        self._rows = torch.where(unless, self._rows, torch.cat([self._rows[1:], values[None]]))

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self._rows.cpu()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._rows = state["rows"]
