"""Reads COCO annotation files, and repairs the common faults of labelling tools."""

import marshal
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from engine.utils import InputError, report_progress

from ..vision.images import image_size
from ..vision.names import class_name
from .annotations import Annotations, Record, Repairs, merged_classes
from .entries import EntryError, IdTable, Size, field, flag, identifier, numbers, read_json, size_of
from .image_search import ImageSearch, usual_roots
from .repairs import image_record, read_shape, with_objects

_MAX_ID_DIGITS = 640  # `int` may refuse more


def read_coco(path: str, image_root: str = "", extra_keys: Sequence[str] = ()) -> Annotations:
    """Read the classes and images, sorted by id. Without `image_root`, search near the file."""
    file = CocoFile(path)
    return Annotations(file.classes, file.category_ids, file.records(image_root, extra_keys))


def _argsort_ids(ids: Sequence[Any]) -> list[int]:
    """The indices that sort `ids`. Whole numbers written as text sort as numbers."""

    def key(position: int) -> tuple[int, Any]:
        value = ids[position]
        if isinstance(value, str):
            return (
                (0, int(value))
                if value.isdecimal() and len(value) <= _MAX_ID_DIGITS
                else (1, value)
            )
        return 0, value

    return sorted(range(len(ids)), key=key)


class _Offset(int):
    """Where an annotation starts in an `_AnnotationStore`."""

    __slots__ = ()


class _AnnotationStore:
    """Stores parsed annotations as bytes, which take far less memory than dicts."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def put(self, entry: dict[str, Any]) -> Any:
        """A JSON `object_hook` that stores an annotation and returns its offset."""
        if "image_id" not in entry or "category_id" not in entry or "file_name" in entry:
            return entry
        offset = _Offset(len(self._buffer))
        self._buffer += marshal.dumps(entry)
        return offset

    def get(self, entry: Any) -> Any:
        if isinstance(entry, _Offset):
            return marshal.loads(memoryview(self._buffer)[entry:])
        return entry


class CocoFile:
    """A parsed file whose ids are checked. Boxes and masks are checked as `records` runs."""

    def __init__(self, path: str) -> None:
        self._path, self._repairs, self._store = path, Repairs(), _AnnotationStore()
        content = read_json(path, self._store.put)
        if not isinstance(content, dict):
            raise InputError(f"{path} is not a COCO annotation file with images and categories.")
        if "shapes" in content and "images" not in content:
            raise InputError(f"{path} holds LabelMe's labels for one image. Name its folder.")
        info = content.get("info")
        self._label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
        self._sections = {key: content.get(key) or [] for key in ("images", "categories")}
        for key, entries in self._sections.items():
            if not entries or not isinstance(entries, list):
                raise InputError(f"{path} lists no {key}. Export it in COCO's format, with them.")
        self._sections["annotations"] = content.get("annotations") or []
        if not isinstance(self._sections["annotations"], list):
            raise InputError(f"{path}: annotations must be a list. Export it in COCO's format.")

        self._images = self._distinct("images", "file_name")
        categories = self._distinct("categories", "name")
        names = [class_name(self._sections["categories"][i]["name"]) for i in categories.values()]
        self.classes, self._labels = merged_classes(names, self._repairs)
        self._category_table = IdTable("category_id", categories)
        self._objects, uses = self._group_by_image()

        # Of the ids that share a name, results are given the one that the annotations use most.
        ranked = sorted(enumerate(categories), key=lambda pair: (uses[pair[0]], -pair[0]))
        own_id = {self._labels[position]: category_id for position, category_id in ranked}
        self.category_ids = [own_id[label] for label in range(len(self.classes))]

    def label_of(self, entry: Any, repairs: Repairs) -> int:
        """The index in `classes` of an entry's `category_id`."""
        return self._labels[self._category_table.find(entry, repairs)]

    def records(self, image_root: str = "", extra_keys: Sequence[str] = ()) -> Iterator[Record]:
        """The data set dicts. An image that is not found gets its expected path."""
        search = ImageSearch(self._path, usual_roots(self._path, image_root))
        for (image_id, index), objects in zip(self._images.items(), self._objects, strict=True):
            try:
                record = self._image(self._sections["images"][index], objects, search)
            except EntryError as error:
                raise self._entry_error("images", index, error) from None
            size = size_of(record)
            annotations = (self._annotation(position, size, extra_keys) for position in objects)
            yield with_objects(record | {"image_id": image_id}, annotations, self._repairs)
            report_progress()
        self._repairs.report(self._path)

    def _entry_error(self, section: str, index: int, error: EntryError) -> InputError:
        entry = self._store.get(self._sections[section][index])
        known_as = f" (id {entry['id']!r:.60})" if isinstance(entry, dict) and "id" in entry else ""
        return InputError(f"{self._path}, {section}[{index}]{known_as}: {error}")

    def _distinct(self, section: str, name: str) -> dict[Any, int]:
        """The first index of each id in `section`, sorted by id."""
        entries = self._sections[section]
        first: dict[Any, int] = {}
        for index, entry in enumerate(entries):
            try:
                if name == "file_name" and isinstance(entry, dict) and "coco_url" in entry:
                    entry.setdefault(name, entry["coco_url"])  # LVIS gives nothing else
                earlier = first.setdefault(identifier(entry, "id"), index)
                if field(entry, name) != entries[earlier][name]:
                    raise EntryError(
                        f"{entry[name]} has the same id as {entries[earlier][name]}. "
                        "Give each its own."
                    )
            except EntryError as error:
                raise self._entry_error(section, index, error) from None
        if len(first) < len(entries):
            self._repairs[f"repeated {section} dropped"] = len(entries) - len(first)
        ids = list(first)
        return {ids[position]: first[ids[position]] for position in _argsort_ids(ids)}

    def _group_by_image(self) -> tuple[list[list[int]], Counter[int]]:
        """Each image's positions in `annotations`, and how often each category is used."""
        table = IdTable("image_id", self._images)
        objects: list[list[int]] = [[] for _ in self._images]
        uses: Counter[int] = Counter()
        ids, counted_later = set(), Repairs()
        for index, packed in enumerate(self._sections["annotations"]):
            entry = self._store.get(packed)
            try:
                objects[table.find(entry, self._repairs)].append(index)
                uses[self._category_table.find(entry, counted_later)] += 1
            except EntryError as error:
                raise self._entry_error("annotations", index, error) from None
            if entry.get("id") and isinstance(entry["id"], int | str):
                ids.add(entry["id"])
        if replaced := uses.total() - len(ids):
            self._repairs["missing, zero or repeated annotation ids replaced"] = replaced
        return objects, uses

    def _image(self, entry: dict[str, Any], objects: list[int], search: ImageSearch) -> Record:
        written = str(entry["file_name"])
        found = search.find(written)
        if found and not found.endswith(written):
            self._repairs["images found at a different path"] += 1
        sides = (entry.get("width"), entry.get("height"))
        # Label Studio writes a photo's size before its EXIF rotation, and its boxes after it.
        if found and self._label_studio and sides != image_size(found) == sides[::-1]:
            entries = (self._store.get(self._sections["annotations"][index]) for index in objects)
            if any(one.get("segmentation") for one in entries):
                raise EntryError(
                    f"{written} has an EXIF rotation, so Label Studio has stretched its polygons. "
                    "Export the project as YOLO."
                )
            sides = (0, 0)
        return image_record(found or search.expected(written), bool(found), sides, self._repairs)

    def _annotation(self, index: int, size: Size, extra_keys: Sequence[str]) -> Record | None:
        entry = self._store.get(self._sections["annotations"][index])
        try:
            annotation = read_shape(entry, size, self._repairs)
            if annotation is None:
                return None
            if entry.get("area"):
                annotation["area"] = abs(numbers([entry["area"]], "area")[0])
        except EntryError as error:
            raise self._entry_error("annotations", index, error) from None
        annotation["category_id"] = self.label_of(entry, self._repairs)
        annotation["iscrowd"] = flag(entry.get("iscrowd"))
        for key in ("keypoints", *extra_keys):
            if key in entry:
                annotation.setdefault(key, entry[key])
        return annotation
