"""Reads Pascal VOC: an XML file for each image, and a split file that lists the images."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from xml.etree import ElementTree

from engine.utils import InputError, PathManager, read_text, report_progress

from ..vision.images import EXTENSIONS
from ..vision.names import class_name, first_few
from .annotations import Annotations, Record, Repairs
from .boxes import BoxMode
from .entries import EntryError, errors_at, flag, numbers
from .image_search import ImageSearch
from .label_files import number_classes
from .limits import MAX_MISSING, MAX_SPLIT_BYTES, MAX_XML_BYTES, LimitedTreeBuilder
from .repairs import KEYPOINTS, REPEATED, image_record, read_shape, with_objects

# The split files of single classes follow each name with whether the class is in the image.
_PRESENCE_COLUMN = re.compile(r"\s+(-1|0|1)$")
_COORDINATE = re.compile(r"\b[xy]\d*$")


def voc_root(split_file: str) -> str | None:
    """The folder that holds `Annotations`: the split file's own, or one of the two above it."""
    folder = os.path.dirname(split_file if "://" in split_file else os.path.abspath(split_file))
    for _ in range(3):
        if PathManager.isdir(os.path.join(folder, "Annotations")):
            return folder
        folder = os.path.dirname(folder)
    return None


def read_voc(split_file: str, class_names: Sequence[str] | None = None) -> Annotations:
    """The images of a split. The classes are `class_names`, or else all that occur, sorted."""
    text = read_text(split_file, max_bytes=MAX_SPLIT_BYTES)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not lines:
        raise InputError(f"{split_file} lists no images. Put one image's name on each line.")
    root = voc_root(split_file)
    if root is None:
        raise InputError(
            f"{split_file} is read as a Pascal VOC split, but no folder Annotations is beside it "
            "or above it. Lay the data out as ImageSets/Main, Annotations and JPEGImages."
        )
    repairs = Repairs()
    files = _annotation_files(split_file, root, lines)
    repairs[REPEATED] = len(lines) - len(files)
    folders = [os.path.join(root, name) for name in ("JPEGImages", "images", "Annotations")]
    search = ImageSearch(split_file, folders)
    records = {path: read_voc_file(path, name, search, repairs) for name, path in files.items()}
    annotations = number_classes(records, repairs, class_names)
    repairs.report(split_file)
    return annotations


def _annotation_files(split_file: str, root: str, lines: list[str]) -> dict[str, str]:
    """The XML file of each image. A line may also be a file name or a path."""
    search = ImageSearch(split_file, [os.path.join(root, "Annotations")])
    files, missing = {}, []
    for line in dict.fromkeys(lines):
        report_progress()
        for name in (line, _PRESENCE_COLUMN.sub("", line)):
            stem, extension = os.path.splitext(name)
            name = stem if extension.lower() in (*EXTENSIONS, ".xml") else name
            if path := search.find(f"{name}.xml"):
                relative = path.removeprefix(os.path.join(root, "Annotations", ""))
                files[os.path.splitext(relative)[0]] = path
                break
        else:
            missing.append(line)
            if len(missing) == MAX_MISSING:
                break
    if missing:
        at_least = " (the search stopped there)" if len(missing) == MAX_MISSING else ""
        raise InputError(
            f"{split_file} lists images that have no XML file in {root}/Annotations: "
            f"{first_few(missing)}{at_least}. Add the files, or remove the lines."
        )
    return files


def _parse(path: str) -> ElementTree.Element:
    def parse(content: str | bytes) -> ElementTree.Element:
        parser = ElementTree.XMLParser(target=LimitedTreeBuilder(path))
        return ElementTree.fromstring(content, parser)

    try:
        with PathManager.open(path, "rb") as file:
            raw = file.read(MAX_XML_BYTES + 1)
        if len(raw) <= MAX_XML_BYTES:  # or else `read_text` refuses it
            return parse(raw)
    except InputError:
        raise
    except (SyntaxError, ValueError, LookupError, OSError):
        pass
    # Version 0.1 also read files with a wrong or unsupported declared encoding, or a blank line
    # before the declaration. The parser accepts those only as stripped text.
    try:
        return parse(read_text(path, max_bytes=MAX_XML_BYTES).lstrip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not valid XML: {error}. Export it again.") from None


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext("/".join(f"{{*}}{tag}" for tag in path.split("/"))) or "").strip()


def read_voc_file(path: str, image_id: str, search: ImageSearch, repairs: Repairs) -> Record:
    """One image's record, with a class name in each `category_id`."""
    tree = _parse(path)
    if tree.tag.rpartition("}")[2] != "annotation":
        raise InputError(f"{path} holds <{tree.tag}>, not <annotation>. Export it as Pascal VOC.")
    # Renaming leaves <filename> stale, so the XML file's own name is tried first.
    found = search.find_by_stem(image_id) or search.find(_text(tree, "filename"))
    image = found or search.expected(image_id + EXTENSIONS[0])
    with errors_at(f"{path}, <size>"):
        sides = [_text(tree, f"size/{side}") for side in ("width", "height")]
        record = image_record(image, bool(found), sides, repairs)
    objects = []
    for number, element in enumerate(tree.findall("{*}object"), start=1):
        with errors_at(f"{path}, object {number}"):
            objects.append(_annotation(element, repairs))
    report_progress()
    return with_objects(record | {"image_id": image_id}, objects, repairs)


def _annotation(element: ElementTree.Element, repairs: Repairs) -> Record | None:
    name, entry = class_name(_text(element, "name")), _shape(element)
    if not name or not any(entry.values()):
        raise EntryError("it needs a <name> and a <bndbox>. Add them, or remove the object.")
    if any(element.find(f"{{*}}{tag}") is not None for tag in ("point", "keypoints")):
        repairs[KEYPOINTS] += 1
    shape = read_shape(entry, None, repairs, BoxMode.XYXY_ABS)
    if shape and "bbox" in entry:
        left, top, right, bottom = shape["bbox"]
        shape["bbox"][:2] = _from_zero(left, right), _from_zero(top, bottom)
    return shape and shape | {"category_id": name, "difficult": flag(_text(element, "difficult"))}


def _from_zero(start: float, end: float) -> float:
    """VOC counts pixels from 1 and includes the last one. Some tools count from 0."""
    return max(start - 1, 0.0) if end > 0 else start - 1


def _shape(element: ElementTree.Element) -> Record:
    """An object's box, with Roboflow's polygons, and CVAT's or roLabelImg's rotation."""
    entry: Record = {"segmentation": []}
    for attribute in element.iterfind("{*}attributes/{*}attribute"):
        if _text(attribute, "name") == "rotation":
            with suppress(ValueError):  # an attribute of the user's own
                entry["attributes"] = {"rotation": float(_text(attribute, "value"))}
    for polygon in element.iterfind("{*}polygon"):
        texts = [one.text for one in polygon.iter() if _COORDINATE.search(one.tag)]
        entry["segmentation"].append([value - 1 for value in numbers(texts, "<polygon>")])
    if element.find("{*}bndbox") is not None:
        corners = [_text(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
        entry["bbox"] = numbers(corners, "<bndbox> (xmin, ymin, xmax, ymax)")
    else:
        entry["rotated"] = element.find("{*}robndbox") is not None
    return entry
