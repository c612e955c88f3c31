"""Finds, reads and converts images."""

import functools
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from engine.utils import InputError, PathManager, import_extra, report_progress

from .pixels import FULL_16_BITS, convert, fills_16_bits, is_signed, stored_maximum, to_bytes

if TYPE_CHECKING:
    from PIL.Image import Image as Image
else:
    Image = Any  # Pillow is optional

logger = logging.getLogger(__name__)

# This list decides which files are samples, so changing it changes users' data sets. Pillow's own
# list includes .pdf, .h5 and .mpg, and torchvision's lacks .gif, .jfif and .avif.
EXTENSIONS = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"),
    *(".gif", ".jfif", ".avif", ".ppm", ".pgm"),
)
_WIDTH, _HEIGHT, _EXIF_ORIENTATION = 256, 257, 274  # the tags of TIFF and EXIF
_PNG_METADATA_BYTES = 2**18  # EXIF takes up to 64 KiB, or twice that as text
_QUARTER_TURNS = (5, 6, 7, 8)


def is_ignored(name: str) -> bool:
    """Whether a file or folder is hidden or was created by a tool, like `.DS_Store`."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def find_images(folder: str) -> Iterator[str]:
    """The images in `folder` and below it, sorted by name."""
    for parent, folders, names in os.walk(folder, followlinks=True):
        report_progress()
        folders[:] = sorted(name for name in folders if not is_ignored(name))
        for name in sorted(names):
            if name.lower().endswith(EXTENSIONS) and not is_ignored(name):
                yield os.path.join(parent, name)


@contextmanager
def _open_image(path: str) -> Iterator[Any]:
    pillow = import_extra("PIL.Image", "vision")
    try:
        with PathManager.open(path, "rb") as file, pillow.open(file) as image:
            yield image
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, pillow.DecompressionBombError) as error:
        cause = getattr(error, "strerror", None) or re.sub(r" <.*>", "", str(error)).rstrip(".")
        raise InputError(
            f"Cannot read the image {path}: {cause}. Replace it, or remove it from the data."
        ) from error


def _upright(size: tuple[int, int], exif: Mapping[int, Any]) -> tuple[int, int]:
    return size[::-1] if exif.get(_EXIF_ORIENTATION) in _QUARTER_TURNS else size


def image_size(path: str) -> tuple[int, int]:
    """The width and height of the image after its EXIF rotation, without decoding it."""
    with _open_image(path) as image:
        if image.format == "TIFF":  # whether its `size` is already rotated depends on the version
            return _upright((image.tag_v2[_WIDTH], image.tag_v2[_HEIGHT]), image.getexif())
        if image.format == "PNG":  # its `getexif` decodes it, in case metadata follows the pixels
            image.fp.seek(max(0, image.fp.seek(0, os.SEEK_END) - _PNG_METADATA_BYTES))
            if not re.search(rb"eXIf|type exif|adobe\.xmp", image.fp.read()):
                header = import_extra("PIL.Image", "vision").Image.getexif(image)
                return _upright(image.size, header)
        return _upright(image.size, image.getexif())


def read_image(
    path: str,
    mode: str = "RGB",
    size: tuple[int, int] | None = None,
    pixel_range: Sequence[float] = (),
) -> Image:
    """Read an image in `mode` (`RGB` or `L`), and apply its EXIF rotation.

    `size` is the width and height that its labels were drawn for. If that is the size before the
    rotation, the labelling tool ignored the rotation, so it is not applied. `pixel_range` is as
    `INPUT.PIXEL_RANGE`.
    """
    with _open_image(path) as image:
        if image.format == "TIFF":
            image.load()  # loading applies a TIFF's orientation and removes the tag
        maximum, folder = stored_maximum(image), os.path.dirname(os.path.abspath(path))
        # The other frames of a camera's JPEG are previews or depth maps.
        if getattr(image, "is_animated", False) and image.format != "MPO":
            _warn_of_frames(folder)
        upright = _upright(image.size, image.getexif())
        if size in (None, upright):
            import_extra("PIL.ImageOps", "vision").exif_transpose(image, in_place=True)
        elif size != image.size:
            raise InputError(
                f"{path} is {upright[0]}x{upright[1]} pixels, but its labels are for "
                f"{size[0]}x{size[1]}. Use the image that was labelled, or export the labels again."
            )
        may_be_dark = maximum == 65535 and not pixel_range and not is_signed(image)
        if may_be_dark and not fills_16_bits(image) and _mostly_fills_16_bits(folder):
            pixel_range = FULL_16_BITS
        return convert(image, mode, path, pixel_range, maximum)


@functools.cache
def _mostly_fills_16_bits(folder: str) -> bool:
    """Tells a dark image from one of 12 bits or fewer, by a sample of the images beside it."""
    names = sorted(os.listdir(folder)) if os.path.isdir(folder) else []
    names = [name for name in names if name.lower().endswith(EXTENSIONS) and not is_ignored(name)]
    sample, full = names[:: len(names) // 16 + 1], 0
    for name in sample:
        with suppress(InputError), _open_image(os.path.join(folder, name)) as image:
            full += stored_maximum(image) == 65535 and fills_16_bits(image)
    if mostly := 2 * full >= len(sample) > 0:
        logger.warning(f"{folder} has very dark 16-bit images. They are scaled like the others.")
    return mostly


@functools.cache
def _warn_of_frames(folder: str) -> None:
    logger.warning(
        f"{folder} has images with several frames or pages, and only the first of each is read. "
        "To use the others, save each as a file."
    )


def as_image(source: object, mode: str = "RGB", pixel_range: Sequence[float] = ()) -> Image:
    """Convert a path, a PIL image, or a (C, H, W) tensor, whose values are scaled as a file's."""
    pillow = import_extra("PIL.Image", "vision")
    if isinstance(source, str | os.PathLike):
        return read_image(os.fspath(source), mode, pixel_range=pixel_range)
    if isinstance(source, torch.Tensor) and source.ndim == 3 and len(source) in (1, 3):
        if source.is_complex():
            raise InputError("An image is a tensor of complex numbers. Pass its abs() instead.")
        tensor = source.float() if source.is_floating_point() and source.itemsize < 4 else source
        pixels = tensor.permute(1, 2, 0).squeeze(2).numpy(force=True)
        if pixels.dtype.kind == "i" and not pixel_range and 0 <= pixels.min() <= pixels.max() < 256:
            pixels = pixels.astype(np.uint8)  # a tensor made from Python's integers is int64
        source = pillow.fromarray(to_bytes(pixels, "An image tensor", pixel_range))
    if not isinstance(source, pillow.Image):
        shape = f" of shape {tuple(source.shape)}" if hasattr(source, "shape") else ""
        raise InputError(
            "An image must be a path, a PIL image or a (channels, height, width) tensor, "
            f"but this is a {type(source).__name__}{shape}."
        )
    name = getattr(source, "filename", "") or "A PIL image"
    return convert(source, mode, name, pixel_range, stored_maximum(source))


def to_tensor(image: Image) -> torch.Tensor:
    """The image's bytes as (channels, height, width)."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1).contiguous()
