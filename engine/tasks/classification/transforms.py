"""Transforms an image of any size into the classifier's square uint8 input."""

import torch

from engine.config import CfgNode
from engine.utils import import_extra

from ..vision.config import flip_axes
from ..vision.images import Image, as_image, to_tensor


class CenterCrop:
    """The evaluation transform: crops the center of the image and resizes it."""

    def __init__(self, cfg: CfgNode) -> None:
        self.mode, self.size, self.share = cfg.INPUT.FORMAT, cfg.INPUT.SIZE, cfg.INPUT.TEST_CROP
        self.pixel_range = cfg.INPUT.PIXEL_RANGE

    def __call__(self, source: object) -> torch.Tensor:
        return to_tensor(self.crop(as_image(source, self.mode, self.pixel_range)))

    def crop(self, image: Image) -> Image:
        box = None
        if self.share:
            side = self.share * min(image.size)
            left, top = (image.width - side) / 2, (image.height - side) / 2
            box = (left, top, left + side, top + side)
        bilinear = import_extra("PIL.Image", "vision").Resampling.BILINEAR
        return image.resize((self.size, self.size), bilinear, box)


class RandomCrop:
    """The training transform: a random crop, an optional torchvision policy, and random flips."""

    def __init__(self, cfg: CfgNode) -> None:
        transforms = import_extra("torchvision.transforms", "vision")
        self.mode, self.flip_axes = cfg.INPUT.FORMAT, flip_axes(cfg.INPUT.RANDOM_FLIP)
        self.pixel_range = cfg.INPUT.PIXEL_RANGE
        self.steps = [CenterCrop(cfg).crop]
        if cfg.INPUT.MIN_CROP_AREA < 1:
            scale = (cfg.INPUT.MIN_CROP_AREA, 1.0)
            self.steps = [transforms.RandomResizedCrop(cfg.INPUT.SIZE, scale)]
        if cfg.INPUT.AUTO_AUGMENT:
            self.steps.append(getattr(transforms, cfg.INPUT.AUTO_AUGMENT)())

    def __call__(self, source: object) -> torch.Tensor:
        image = as_image(source, self.mode, self.pixel_range)
        for step in self.steps:
            image = step(image)
        return to_tensor(image).flip([axis for axis in self.flip_axes if torch.rand(()) < 0.5])
