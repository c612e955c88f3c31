"""Maps a data set dict to a detector's input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from engine.config import CfgNode
from engine.utils import InputError, import_extra

from ..vision.config import flip_axes
from ..vision.images import Image, read_image, to_tensor
from .annotations import Record
from .boxes import BoxMode, box_of
from .masks import decode, mask_of


@dataclass(frozen=True)
class DetectionMapper:
    """Reads, resizes and flips an image with its objects.

    The result keeps the dict's other fields, with the original `height` and `width`, and adds
    `image` (RGB bytes, channels first) and `target`, which is torchvision's: `boxes`, `labels`
    from 1 and perhaps `masks`. Crowds and objects outside the image are left out of it.

    Args:
        short_sides: the short side is resized to one of these, at random; 0 keeps the size.
        max_size: the maximum long side, which takes priority over `short_sides`.
        flip_axes: each of these axes (-1 or -2) is flipped half of the time.
        pixel_range: as `INPUT.PIXEL_RANGE`.
    """

    short_sides: Sequence[int]
    max_size: int
    flip_axes: Sequence[int] = ()
    with_masks: bool = False
    pixel_range: Sequence[float] = ()

    @classmethod
    def from_config(cls, cfg: CfgNode, training: bool, with_masks: bool) -> "DetectionMapper":
        options, levels = cfg.INPUT, cfg.INPUT.PIXEL_RANGE
        if not training:
            return cls((options.MIN_SIZE_TEST,), options.MAX_SIZE_TEST, (), with_masks, levels)
        if min(options.MIN_SIZE_TRAIN, default=-1) < 0:
            raise InputError(f"INPUT.MIN_SIZE_TRAIN is {options.MIN_SIZE_TRAIN}. List pixel sizes.")
        axes = flip_axes(options.RANDOM_FLIP)
        return cls(options.MIN_SIZE_TRAIN, options.MAX_SIZE_TRAIN, axes, with_masks, levels)

    def __call__(self, record: Record) -> dict[str, Any]:
        size = (record["width"], record["height"]) if record.get("width") else None
        image = read_image(record["file_name"], size=size, pixel_range=self.pixel_range)
        sample = {key: value for key, value in record.items() if key != "annotations"}
        sample |= self.resized(image)
        sample["target"] = self._target(record.get("annotations", ()), image, sample["image"])
        for axis in self.flip_axes:
            if torch.rand(()) < 0.5:
                _flip(sample, axis)
        return sample

    def resized(self, image: Image) -> dict[str, Any]:
        """The detector's input for an image without annotations."""
        choice = int(torch.randint(len(self.short_sides), ())) if len(self.short_sides) > 1 else 0
        short_side = self.short_sides[choice]
        scale = min(short_side / min(image.size), self.max_size / max(image.size)) or 1
        width, height = (max(1, round(side * scale)) for side in image.size)
        bilinear = import_extra("PIL.Image", "vision").Resampling.BILINEAR
        pixels = to_tensor(image.resize((width, height), bilinear))
        return {"image": pixels, "height": image.height, "width": image.width}

    def _target(
        self, annotations: Sequence[Record], original: Image, resized: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        objects = [annotation for annotation in annotations if not annotation.get("iscrowd")]
        height, width = resized.shape[1:]
        boxes = torch.tensor([box_of(one, BoxMode.XYXY_ABS) for one in objects]).view(-1, 4)
        boxes *= torch.tensor([width / original.width, height / original.height] * 2)
        boxes = boxes.clamp(min=0).minimum(torch.tensor([width, height] * 2))
        labels = torch.tensor([one["category_id"] + 1 for one in objects], dtype=torch.int64)
        target = {"boxes": boxes, "labels": labels}
        if self.with_masks:
            size = (original.height, original.width)
            masks = torch.from_numpy(decode([mask_of(one, *size) for one in objects], *size))
            masks = functional.interpolate(masks[:, None], (height, width), mode="nearest-exact")
            target["masks"] = masks[:, 0]
        # A flip could round a thinner box to zero size, which torchvision rejects.
        visible = (boxes[:, 2:] - boxes[:, :2] > 1e-2).all(dim=1)
        return {key: values[visible] for key, values in target.items()}


def _flip(sample: dict[str, Any], axis: int) -> None:
    target = sample["target"]
    sample["image"] = sample["image"].flip(axis)
    if "masks" in target:
        target["masks"] = target["masks"].flip(axis)
    ends = [0, 2] if axis == -1 else [1, 3]
    target["boxes"][:, ends] = sample["image"].shape[axis] - target["boxes"][:, ends[::-1]]
