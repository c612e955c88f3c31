"""Reads the IDX files of MNIST and similar data sets."""

import gzip
import math
import os
import re
import zlib
from functools import cached_property

import numpy as np
import torch

from engine.utils import InputError, PathManager

from .arrays import ImageArrays

IDX_NAME = re.compile(r"(images|labels)([-._])idx\d(?=-ubyte(\.gz)?$)", re.IGNORECASE)
_GZIP_MAGIC = b"\x1f\x8b"
_UNSIGNED_BYTES = b"\0\0\x08"


def read_idx(path: str) -> np.ndarray:
    """Read an IDX file of unsigned bytes, gzipped or not."""
    try:
        with PathManager.open(path, "rb") as file:
            raw = file.read()
        # Some browsers unpack a download but keep its `.gz` name. Version 0.1 read such files.
        raw = gzip.decompress(raw) if raw.startswith(_GZIP_MAGIC) else raw
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from error
    if not raw.startswith(_UNSIGNED_BYTES) or len(raw) < 4 or len(raw) < 4 + 4 * raw[3]:
        raise InputError(f"{path} is not an IDX file of bytes: it starts with {raw[:16]!r}.")
    shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4).tolist()
    values = np.frombuffer(raw, np.uint8, offset=4 + 4 * len(shape))
    if len(values) != math.prod(shape):
        raise InputError(
            f"{path} should hold {math.prod(shape)} values but holds {len(values)}. "
            "Download it again."
        )
    return values.reshape(shape).copy()


class IdxImages(ImageArrays):
    """A pair of IDX files, given the path of either. The classes are named by their numbers."""

    def __init__(self, path: str) -> None:
        self._images_path = _paired_file(path, "images", dimensions=(3, 4))
        self._labels_path = _paired_file(path, "labels", dimensions=(1,))
        numbers, labels = np.unique(read_idx(self._labels_path).ravel(), return_inverse=True)
        self.classes = [str(number) for number in numbers]
        self.labels = torch.from_numpy(labels).long()

    @cached_property
    def images(self) -> torch.Tensor:  # type: ignore[override]
        images = torch.from_numpy(read_idx(self._images_path))
        if images.ndim not in (3, 4) or len(images) != len(self.labels):
            raise InputError(
                f"{self._images_path} holds an array of shape {tuple(images.shape)}, but "
                f"{self._labels_path} labels {len(self.labels)} images. Use a pair of one split."
            )
        return images[:, None] if images.ndim == 3 else images.permute(0, 3, 1, 2).contiguous()


def _paired_file(path: str, kind: str, dimensions: tuple[int, ...]) -> str:
    """The images or labels file that belongs with `path`. It may be `path` itself."""
    folder, name = os.path.split(path)
    match = IDX_NAME.search(name)
    if match is None or match[1].lower() == kind:
        return path
    stems = [f"{name[: match.start()]}{kind}{match[2]}idx{count}-ubyte" for count in dimensions]
    candidates = [os.path.join(folder, stem + ending) for stem in stems for ending in ("", ".gz")]
    for candidate in candidates:
        if PathManager.isfile(candidate):
            return candidate
    raise InputError(f"{path} needs its {kind} beside it, in {candidates[0]} or the same with .gz.")
