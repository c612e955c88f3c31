"""Limits on the size and the nesting of annotation files. `docs/faults.md` states them."""

import os
import stat
from typing import Any
from xml.etree import ElementTree

import numpy as np
import psutil

from engine.utils import InputError, report_progress

MAX_JSON_BYTES = 100_000_000_000
MAX_SPLIT_BYTES = 256_000_000
MAX_XML_BYTES = 16_000_000
MAX_YOLO_BYTES = 16_000_000
MAX_LABELME_BYTES = 256_000_000
MAX_DEPTH = 100
MAX_PATH_LENGTH = 4096
MAX_CLASS_DIGITS = 5
# A wrong list may have millions of lines, and the search for each takes several system calls.
MAX_MISSING = 1000

_CHUNK = 1 << 22
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[[*b"[{"]], _DEPTH_CHANGE[[*b"]}"]] = 1, -1


def check_json_size(path: str) -> None:
    """Refuse a local file that is too large, before any of it is read."""
    if not os.path.exists(path):
        return
    status = os.stat(path)
    if stat.S_ISCHR(status.st_mode) or stat.S_ISBLK(status.st_mode):
        raise InputError(f"{path} is a device, not a file. Name a COCO .json.")
    # Its bytes and its text are in memory at the same time.
    limit = min(MAX_JSON_BYTES, (psutil.virtual_memory().total + psutil.swap_memory().total) // 2)
    if status.st_size > limit:
        raise InputError(
            f"{path} is larger than {limit:,} bytes, which is the limit on this machine. Split it "
            "into several files, and list them all in DATASETS."
        )


def check_json_depth(path: str, text: str) -> None:
    """Count the brackets outside strings. `json` has no limit but that of Python's stack."""
    depth, quotes, escape = 0, 0, b""
    for start in range(0, len(text), _CHUNK):
        chunk = (escape + text[start : start + _CHUNK].encode()).replace(b"\\\\", b"")
        escape = b"\\" if chunk.endswith(b"\\") else b""
        marks = np.frombuffer(chunk.replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
        if len(marks):
            quotes_so_far = quotes + np.cumsum(marks == ord('"'))
            depths = depth + np.cumsum(_DEPTH_CHANGE[marks] * (quotes_so_far % 2 == 0))
            _check_depth(path, depths.max())
            depth, quotes = depths[-1], quotes_so_far[-1]
        report_progress()


class LimitedTreeBuilder(ElementTree.TreeBuilder):
    """Builds the tree of the XML file `path`, and counts it as its entities are expanded."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path, self._depth, self._size = path, 0, 0

    def start(self, tag: Any, attributes: Any, /) -> ElementTree.Element:
        self._depth += 1
        _check_depth(self._path, self._depth)
        self._add(len("<a/>") + sum(map(len, attributes.values())))
        return super().start(tag, attributes)

    def end(self, tag: str, /) -> ElementTree.Element:
        self._depth -= 1
        return super().end(tag)

    def data(self, text: str, /) -> None:
        self._add(len(text))
        super().data(text)

    def _add(self, size: int) -> None:
        self._size += size
        if self._size > MAX_XML_BYTES:
            raise InputError(
                f"{self._path} has entities that expand to more than {MAX_XML_BYTES:,} characters, "
                "which is the limit. Remove its <!ENTITY> lines, or export it again."
            )


def _check_depth(path: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(
            f"{path} is nested more than {MAX_DEPTH} levels deep, which is the limit. Check that "
            "it is the right file, and export it again."
        )
