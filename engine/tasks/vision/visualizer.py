"""Draws predictions on images."""

import colorsys
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.utils import import_extra

from .images import Image

_GOLDEN_RATIO = 0.618033988749895
_MASK_OPACITY = 110
_MIN_SIDE = 320


def _colour(label: int) -> tuple[int, ...]:
    """A bright colour. Steps of the golden ratio keep neighbouring labels far apart in hue."""
    return tuple(round(255 * c) for c in colorsys.hsv_to_rgb(label * _GOLDEN_RATIO % 1, 0.7, 1))


class _Canvas:
    """An RGB image to draw on. A small one is enlarged, so that the captions can be read."""

    def __init__(self, image: Image) -> None:
        self._pillow = import_extra("PIL.Image", "vision")
        self._scale = -(-_MIN_SIDE // max(image.size))
        self.image = self._enlarged(image)
        self._draw = import_extra("PIL.ImageDraw", "vision").Draw(self.image)
        self._line = max(2, max(self.image.size) // 400)
        self._font = import_extra("PIL.ImageFont", "vision").load_default(size=7 * self._line)

    def _enlarged(self, image: Image) -> Image:
        size = (image.width * self._scale, image.height * self._scale)
        return image.resize(size, self._pillow.Resampling.NEAREST)

    def shade(self, mask: np.ndarray, label: int) -> None:
        """Tint the pixels at which the (height, width) `mask` is true."""
        opacity = self._pillow.fromarray(mask.astype(np.uint8) * _MASK_OPACITY)
        self.image.paste(_colour(label), mask=self._enlarged(opacity))

    def box(self, corners: Sequence[float], label: int) -> None:
        scaled = [value * self._scale for value in corners]
        self._draw.rectangle(scaled, outline=_colour(label), width=self._line)

    def caption(self, text: str, label: int, corner: Sequence[float] = (0, 0)) -> None:
        """Write `text` above `corner`, or as close to it as the image allows."""
        width, height = (side + 4 for side in self._draw.textbbox((0, 0), text, self._font)[2:])
        left = max(min(corner[0] * self._scale, self.image.width - width), 0)
        top = max(corner[1] * self._scale - height, 0)
        self._draw.rectangle((left, top, left + width, top + height), fill=_colour(label))
        self._draw.text((left + 2, top), text, fill="black", font=self._font)


def draw(image: Image, output: dict[str, Any]) -> Image:
    """A copy of an RGB image with a predictor's `output` on it: boxes and masks, or the class."""
    picture, classes = _Canvas(image), output["classes"]
    labels, scores = output["labels"].tolist(), output["scores"].tolist()
    if "boxes" not in output:
        picture.caption(f"{classes[labels[0]]} {scores[0]:.0%}", labels[0])
        return picture.image
    for mask, label in zip(output.get("masks", ()), labels, strict=False):
        picture.shade(mask[0].numpy() > 0.5, label)
    boxes = output["boxes"].tolist()
    for box, label in zip(boxes, labels, strict=True):
        picture.box(box, label)
    for box, label, score in reversed([*zip(boxes, labels, scores, strict=True)]):  # best on top
        picture.caption(f"{classes[label - 1]} {score:.0%}", label, box)
    return picture.image
