"""Converts pixels of any type to bytes, by levels that do not depend on an image's contrast."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.utils import InputError, import_extra

_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_WHITE_IS_ZERO, _SIGNED = 0, 2
FULL_16_BITS = (0, 65535)


def to_bytes(pixels: np.ndarray, name: str, pixel_range: Sequence[float] = ()) -> np.ndarray:
    """Scale `pixel_range`, or else the usual range that the values fit, to 0 to 255."""
    if pixels.dtype in (np.uint8, bool):
        return pixels * np.uint8(255) if pixels.dtype == bool else pixels
    if not np.isfinite(pixels).all():
        raise InputError(f"{name} has NaN or infinite pixels. Replace them, as np.nan_to_num does.")
    if pixel_range and (len(pixel_range) != 2 or pixel_range[0] >= pixel_range[1]):
        raise InputError(
            f"INPUT.PIXEL_RANGE is {list(pixel_range)}. Give the value of black and then the "
            "higher one of white, such as [0, 4095]."
        )
    black, white = pixel_range or (0, _white_level(pixels, name))
    values = pixels.astype(np.promote_types(pixels.dtype, np.float32)).clip(black, white) - black
    if (black, white) in ((0, 255), FULL_16_BITS):  # keep the upper byte, as Pillow does for colour
        return (values / ((white + 1) / 256)).astype(np.uint8)
    return np.rint(values * (255 / (white - black))).astype(np.uint8)


def _white_level(pixels: np.ndarray, name: str) -> int:
    low, high = pixels.min().item(), pixels.max().item()
    levels, margin = [1, 255, 65535], 1 / 16  # resampling makes floats overshoot
    if pixels.dtype.kind != "f":
        top, margin = np.iinfo(pixels.dtype).max, 0
        levels = [top] if top == 65535 else [min(level, top) for level in (255, 65535, top)]
    for white in levels:
        # Values far below a level are more likely to have another scale than to be that dark.
        is_visible = high >= (1 / 255 if white == 1 else white / 16) or low == high == 0
        if is_visible and -margin * white <= low and high <= (1 + margin) * white:
            return white
    raise InputError(
        f"{name} has {pixels.dtype.name} pixels from {low:g} to {high:g}, which fit no usual "
        "scale. Set INPUT.PIXEL_RANGE to the values of black and white in your data, such as "
        "[0, 4095] for 12 bits or [0, 65535] for 16, or convert the images to 8 bits."
    )


def stored_maximum(image: Any) -> int:
    """The largest value that the image's file can store, or 0. Call this before it is loaded."""
    if image.format == "TIFF":
        return 2 ** max(image.tag_v2.get(_BITS_PER_SAMPLE, [1])) - 1
    if image.format not in ("PNG", "PPM") or not image.tile:
        return 0
    arguments = image.tile[0][3]  # Pillow's raw mode, or a tuple that ends with a PPM's maxval
    return arguments[-1] if isinstance(arguments, tuple) else 65535 * (";16" in arguments)


def convert(image: Any, mode: str, name: str, pixel_range: Sequence[float], maximum: int) -> Any:
    """A copy of a PIL image in `mode`, given its `stored_maximum`. Transparency becomes white."""
    pillow = import_extra("PIL.Image", "vision")
    is_full = tuple(pixel_range) == FULL_16_BITS
    if image.mode[0] in "IF" or is_signed(image):  # Pillow would clip the values at 255
        image = pillow.fromarray(_grey_bytes(image, name, pixel_range, maximum))
    elif image.mode in ("La", "LAB"):  # Pillow converts these to few other modes
        image = image.convert("LA" if image.mode == "La" else "RGB")
    elif maximum == 65535 and not (is_full if pixel_range else fills_16_bits(image)):
        raise InputError(
            f"{name} has several channels of 16 bits, of which Pillow reads only the upper 8, and "
            "its values do not fill them. Convert it to 8 bits or, if it is just dark, set "
            "INPUT.PIXEL_RANGE to [0, 65535]."
        )
    if image.has_transparency_data:
        layer = image.convert("RGBA")
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), layer)
        if image.getcolors(1) and image.getpixel((0, 0)) == (255,) * 4 and not layer.getcolors(1):
            raise InputError(
                f"All that {name} shows is white or transparent, and transparent pixels are read "
                "as white. Save it without transparency, on a background of another colour."
            )
    return image.convert(mode)


def is_signed(image: Any) -> bool:
    return _SIGNED in getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT, ())


def fills_16_bits(image: Any) -> bool:
    """Whether an image from a 16-bit file has a value that needs more than 12 bits."""
    if image.mode[0] == "I":
        return bool(np.asarray(image).max() >= 65536 / 16)
    return bool(np.asarray(image.convert("RGB")).max() >= 256 / 16)


def _grey_bytes(image: Any, name: str, pixel_range: Sequence[float], maximum: int) -> np.ndarray:
    """The bytes of a one-channel image, with an alpha channel if a value is transparent."""
    pixels = np.asarray(image)
    if maximum and image.mode != "F":  # Pillow keeps neither the file's size nor its sign
        stored = np.min_scalar_type(-maximum // 2 if is_signed(image) else maximum)
        pixels = pixels.astype(stored)
        if maximum < np.iinfo(stored).max:  # the file states its depth; Pillow scales only a PGM's
            pixel_range = FULL_16_BITS if image.format == "PPM" else pixel_range or (0, maximum)
    grey = to_bytes(pixels, name, pixel_range)
    if getattr(image, "tag_v2", {}).get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        grey = 255 - grey  # Pillow inverts only up to 8 bits
    if "transparency" in image.info:
        return np.dstack([grey, (pixels != image.info["transparency"]) * np.uint8(255)])
    return grey
