"""Finds the images of an annotation file whose paths were written on another machine."""

import os
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from urllib.parse import unquote

from engine.utils import InputError, PathManager

from ..vision.images import EXTENSIONS
from .limits import MAX_PATH_LENGTH


def usual_roots(json_file: str, image_root: str = "") -> list[str]:
    """The folders to search for a COCO file's images: near the file, or in `image_root`."""
    folder, name = os.path.split(json_file)
    parent = os.path.dirname(folder if "://" in folder else os.path.abspath(folder))
    stem = os.path.splitext(name)[0]
    splits = dict.fromkeys([stem, stem.partition("_")[2] or stem, stem.rpartition("_")[2]])
    bases = [folder, os.path.join(folder, "images"), os.path.join(folder, "data")]
    bases += [os.path.join(parent, "images"), parent]
    bases = [image_root] if image_root else bases
    # The split's own folder comes before the neighbours, which may use the same file names.
    by_split = [os.path.join(base, split) for base in bases for split in splits]
    others = [root for root in (*by_split, *bases[1:]) if "://" in root or os.path.isdir(root)]
    return [bases[0], *others]


def parallel_folders(folder: str, old: Iterable[str], new: Iterable[str]) -> list[str]:
    """`folder`, with its last part that is among `old`, in any case, replaced by each of `new`."""
    parts, wanted = folder.split(os.sep), {name.lower() for name in old}
    last = max((index for index, part in enumerate(parts) if part.lower() in wanted), default=None)
    return (
        [] if last is None else [os.sep.join([*parts[:last], n, *parts[last + 1 :]]) for n in new]
    )


class ImageSearch:
    """Looks for a path under `roots`, dropping its leading folders until a file matches."""

    def __init__(self, source: str, roots: list[str]) -> None:
        self._source, self._roots = source, roots
        self._listings: dict[str, dict[str, str]] = {}
        self._written_as: dict[str, str] = {}

    def find(self, written: str) -> str | None:
        """The path of the image, or None. Two different names never lead to one file."""
        if len(written) > MAX_PATH_LENGTH:
            raise InputError(
                f"{self._source} lists a path of more than {MAX_PATH_LENGTH:,} characters, which "
                f"is the limit: {written[:40]!r}... Check that it is the right file."
            )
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

    def find_by_stem(self, stem: str) -> str | None:
        """The image that is named `stem`, with any extension."""
        return next(filter(None, (self.find(stem + extension) for extension in EXTENSIONS)), None)

    def expected(self, written: str) -> str:
        """The expected path of an image that was not found."""
        return os.path.join(self._roots[0], written.replace("\\", "/"))

    def _search(self, name: str) -> str | None:
        if os.path.isabs(name) and os.path.isfile(name):
            return name
        parts = [part for part in name.split("/") if part not in ("", ".")]
        for start in range(len(parts)):
            candidates = [os.path.join(root, *parts[start:]) for root in self._roots]
            found = next(filter(PathManager.isfile, candidates), None)
            found = found or next(filter(None, map(self._match_case, candidates)), None)
            if found:
                return found
        return None

    def _match_case(self, path: str) -> str | None:
        """Windows and macOS find `a.JPG` under the name `a.jpg`, so their exports mix the two."""
        folder, name = os.path.split(path)
        if folder not in self._listings:
            self._listings[folder] = {}
            with suppress(OSError):
                self._listings[folder] = {folded(n): n for n in sorted(os.listdir(folder or "."))}
        actual = self._listings[folder].get(folded(name))
        return actual and os.path.join(folder, actual)


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
