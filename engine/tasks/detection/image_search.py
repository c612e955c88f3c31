"""Finding the image that an annotation file means, wherever its author had it."""

import os
import unicodedata
from contextlib import suppress
from urllib.parse import unquote

from engine.utils import InputError, PathManager


def usual_roots(json_file: str, image_root: str = "") -> list[str]:
    """Where COCO and the labelling tools put a file's images: near it, or in `image_root`."""
    folder, name = os.path.split(json_file)
    parent = os.path.dirname(folder if "://" in folder else os.path.abspath(folder))
    stem = os.path.splitext(name)[0]
    splits = dict.fromkeys([stem, stem.partition("_")[2] or stem, stem.rpartition("_")[2]])
    homes = [folder, os.path.join(folder, "images"), os.path.join(folder, "data")]
    homes += [os.path.join(parent, "images"), parent]
    homes = [image_root] if image_root else homes
    # The split's own folder comes before the neighbours, which may use the same file names.
    by_split = [os.path.join(home, split) for home in homes for split in splits]
    others = [root for root in (*by_split, *homes[1:]) if "://" in root or os.path.isdir(root)]
    return [homes[0], *others]


class ImageSearch:
    """Looks under `roots` for a name, then for ever shorter ends of it."""

    def __init__(self, source: str, roots: list[str]) -> None:
        self._source, self._roots = source, roots
        self._listings: dict[str, dict[str, str]] = {}
        self._written_as: dict[str, str] = {}

    def find(self, written: str) -> str | None:
        """The path of the image, or None. Two different names never lead to one file."""
        name = written.replace("\\", "/")
        path = self._search(name) or ("%" in name and self._search(unquote(name)))
        if not path:
            return None
        first = self._written_as.setdefault(path, name)
        if os.path.normpath(first) != os.path.normpath(name):
            raise InputError(
                f"{self._source} lists both {first} and {name}, and the only file found for either "
                f"is {path}. Restore their folders, or set DATASETS.IMAGE_ROOT."
            )
        return path

    def expected(self, written: str) -> str:
        """Where an image that was not found should have been."""
        return os.path.join(self._roots[0], written.replace("\\", "/"))

    def _search(self, name: str) -> str | None:
        if os.path.isabs(name) and os.path.isfile(name):
            return name
        parts = [part for part in name.split("/") if part not in ("", ".")]
        for start in range(len(parts)):
            candidates = [os.path.join(root, *parts[start:]) for root in self._roots]
            found = next(filter(PathManager.isfile, candidates), None)
            found = found or next(filter(None, map(self._spelt_otherwise, candidates)), None)
            if found:
                return found
        return None

    def _spelt_otherwise(self, path: str) -> str | None:
        """Windows and macOS find `a.JPG` under the name `a.jpg`, so their exports mix the two."""
        folder, name = os.path.split(path)
        if folder not in self._listings:
            self._listings[folder] = {}
            with suppress(OSError):
                self._listings[folder] = {_folded(n): n for n in sorted(os.listdir(folder or "."))}
        actual = self._listings[folder].get(_folded(name))
        return actual and os.path.join(folder, actual)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
