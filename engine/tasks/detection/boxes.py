"""Box formats, and conversion between them."""

from enum import IntEnum
from typing import Any

import numpy as np
import torch

from engine.utils import InputError


class BoxMode(IntEnum):
    """The format of a `bbox`. The values are Detectron2's; only the first two can be converted."""

    XYXY_ABS = 0
    XYWH_ABS = 1
    XYXY_REL = 2
    XYWH_REL = 3
    XYWHA_ABS = 4

    @staticmethod
    def convert(box: Any, from_mode: "BoxMode", to_mode: "BoxMode") -> Any:
        """Convert one box (a list or tuple) or many (an N x 4 array or tensor) to `to_mode`."""
        if from_mode == to_mode:
            return box
        if {from_mode, to_mode} != {BoxMode.XYXY_ABS, BoxMode.XYWH_ABS}:
            raise InputError(
                f"A box cannot be converted from {from_mode!r} to {to_mode!r}. Give upright boxes "
                "in pixels, as BoxMode.XYXY_ABS or BoxMode.XYWH_ABS."
            )
        sign = 1 if to_mode == BoxMode.XYXY_ABS else -1
        if isinstance(box, list | tuple):
            x, y, third, fourth = box
            return type(box)((x, y, third + sign * x, fourth + sign * y))
        converted = box.clone() if isinstance(box, torch.Tensor) else np.array(box)
        converted[..., 2:] += sign * converted[..., :2]
        return converted


def box_of(annotation: dict[str, Any], mode: BoxMode) -> list[float]:
    """An annotation's box in `mode`."""
    return BoxMode.convert([*map(float, annotation["bbox"])], annotation["bbox_mode"], mode)
