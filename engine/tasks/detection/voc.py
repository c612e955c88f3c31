"""Reads Pascal VOC: a split file that lists images, and an XML file for each."""

import os
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from engine.utils import InputError, PathManager, did_you_mean, read_text, report_progress

from ..vision.images import EXTENSIONS, image_size
from ..vision.names import class_name, first_few
from .annotations import Annotations, Record, Repairs
from .boxes import BoxMode
from .coco_entries import EntryError, flag, numbers
from .image_search import ImageSearch
from .limits import MAX_SPLIT_BYTES, MAX_XML_BYTES, LimitedTreeBuilder

# The split files of single classes follow each name with whether the class is in the image.
_PRESENCE_COLUMN = re.compile(r"\s+(-1|0|1)$")
# A wrong file may have millions of lines, and the search for each takes several system calls.
_MAX_MISSING = 1000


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
    if len(files) < len(lines):
        repairs["repeated images dropped"] = len(lines) - len(files)
    folders = [os.path.join(root, name) for name in ("JPEGImages", "images", "Annotations")]
    search = ImageSearch(split_file, folders)
    records = [_record(image_id, path, search, repairs) for image_id, path in files.items()]
    repairs.report(split_file)
    classes = _number_classes(records, class_names, files)
    return Annotations(classes, list(range(len(classes))), records)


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
            if len(missing) == _MAX_MISSING:
                break
    if missing:
        at_least = " (the search stopped there)" if len(missing) == _MAX_MISSING else ""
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


def _record(image_id: str, path: str, search: ImageSearch, repairs: Repairs) -> Record:
    tree = _parse(path)
    if tree.tag.rpartition("}")[2] != "annotation":
        raise InputError(f"{path} holds <{tree.tag}>, not <annotation>. Export it as Pascal VOC.")
    # Renaming leaves <filename> stale, so the XML file's own name is tried first.
    names = [*(image_id + extension for extension in EXTENSIONS), _text(tree, "filename")]
    found = next(filter(None, map(search.find, names)), None)
    record: Record = {"file_name": found or search.expected(names[0]), "image_id": image_id}
    place = "<size>"
    try:
        sides = [_text(tree, f"size/{side}") or 0 for side in ("width", "height")]
        width, height = numbers(sides, "size")
        annotations = []
        for number, element in enumerate(tree.findall("{*}object"), start=1):
            place = f"object {number}"
            annotations.append(_annotation(element, repairs))
    except EntryError as error:
        raise InputError(f"{path}, {place}: {error}") from None
    if min(width, height) <= 0 and found:
        width, height = image_size(found)
        repairs["image sizes read from the files"] += 1
    report_progress()
    size = {"height": round(height), "width": round(width)}
    return record | size | {"annotations": list(filter(None, annotations))}


def _annotation(element: ElementTree.Element, repairs: Repairs) -> Record | None:
    name = class_name(_text(element, "name"))
    if not name or element.find("{*}bndbox") is None:
        raise EntryError("it needs a <name> and a <bndbox>. Add them, or remove the object.")
    corners = [_text(element, f"bndbox/{tag}") for tag in ("xmin", "ymin", "xmax", "ymax")]
    x0, y0, x1, y1 = numbers(corners, "<bndbox> (xmin, ymin, xmax, ymax)")
    if x0 == x1 or y0 == y1:
        repairs["boxes of zero size dropped"] += 1
        return None
    if x0 > x1 or y0 > y1:
        repairs["boxes with swapped corners fixed"] += 1
    # VOC counts pixels from 1 and includes the last one.
    box = [max(min(x0, x1) - 1, 0.0), max(min(y0, y1) - 1, 0.0), max(x0, x1), max(y0, y1)]
    return {
        "category_id": name,
        "bbox": box,
        "bbox_mode": BoxMode.XYXY_ABS,
        "difficult": flag(_text(element, "difficult")),
    }


def _number_classes(
    records: list[Record], class_names: Sequence[str] | None, files: dict[str, str]
) -> list[str]:
    """Replace the name in each `category_id` by its index in the classes, and return those."""
    present = {entry["category_id"] for record in records for entry in record["annotations"]}
    classes = sorted(present) if class_names is None else list(class_names)
    label_of = {name: label for label, name in enumerate(classes)}
    for record in records:
        for annotation in record["annotations"]:
            name = annotation["category_id"]
            if name not in label_of:
                raise InputError(
                    f"{files[record['image_id']]} has a {name!r}, which is not in class_names."
                    f"{did_you_mean(name, classes)} Add it there, or leave class_names out."
                )
            annotation["category_id"] = label_of[name]
    return classes
