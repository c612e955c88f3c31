"""Registers detection data sets in the catalog, and reads them from it."""

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.data import DatasetCatalog, MetadataCatalog, once_per_trainer
from engine.utils import InputError, PathManager, preserved_random_state

from ..vision.names import first_few
from .annotations import Annotations, Record, warn_once
from .coco import read_coco
from .voc import read_voc, voc_root


@dataclass(frozen=True, eq=False)
class _AnnotationFile:
    """A catalog entry that can also yield its records one at a time, to save memory."""

    name: str
    path: str
    image_root: str = ""
    voc: bool = False
    class_names: Sequence[str] | None = None

    def read(self, image_root: str = "") -> Annotations:
        if self.voc:
            annotations = read_voc(self.path, self.class_names)
        else:
            annotations = read_coco(self.path, self.image_root or image_root)
        _set_class_metadata(self.name, annotations)
        return annotations

    def __call__(self) -> list[Record]:
        return list(self.read().records)


def _set_class_metadata(name: str, annotations: Annotations) -> None:
    labels = {category_id: label for label, category_id in enumerate(annotations.category_ids)}
    # `set` rejects a changed value, but the file may have been edited since it was last read.
    vars(MetadataCatalog.get(name)).update(
        thing_classes=annotations.classes, thing_dataset_id_to_contiguous_id=labels
    )


def _register(entry: _AnnotationFile, **metadata: Any) -> None:
    DatasetCatalog.register(entry.name, entry)
    MetadataCatalog.get(entry.name).set(**{"evaluator_type": "coco"} | metadata)


def load_coco_json(
    json_file: str | os.PathLike,
    image_root: str | os.PathLike,
    dataset_name: str | None = None,
    extra_annotation_keys: Sequence[str] | None = None,
) -> list[Record]:
    """Load a COCO file as Detectron2's data set dicts, and repair it where that is safe.

    Args:
        image_root: the images' folder; empty looks in the usual places near the file.
        dataset_name: if given, each `category_id` becomes an index into this data set's
            `thing_classes`, which are set. Otherwise it stays the file's own.
        extra_annotation_keys: further fields of each annotation to keep.
    """
    extra_keys = extra_annotation_keys or ()
    annotations = read_coco(os.fspath(json_file), os.fspath(image_root), extra_keys)
    records = list(annotations.records)
    if dataset_name is not None:
        _set_class_metadata(dataset_name, annotations)
        return records
    for record in records:
        for annotation in record["annotations"]:
            annotation["category_id"] = annotations.category_ids[annotation["category_id"]]
    return records


def register_coco_instances(
    name: str,
    metadata: Mapping[str, Any],
    json_file: str | os.PathLike,
    image_root: str | os.PathLike,
) -> None:
    """Register a COCO file under `name`. It is read when it is used."""
    entry = _AnnotationFile(name, os.fspath(json_file), os.fspath(image_root))
    _register(entry, **{"json_file": entry.path, "image_root": entry.image_root, **metadata})


def register_pascal_voc(
    name: str,
    dirname: str | os.PathLike,
    split: str,
    year: int | None = None,
    class_names: Sequence[str] | None = None,
) -> None:
    """Register `dirname/ImageSets/Main/<split>.txt`. The classes default to all that occur."""
    dirname = os.fspath(dirname)
    path = os.path.join(dirname, "ImageSets", "Main", f"{split}.txt")
    known = {} if class_names is None else {"thing_classes": list(class_names)}
    entry = _AnnotationFile(name, path, voc=True, class_names=class_names)
    _register(entry, dirname=dirname, split=split, year=year, **known)


def _resolve_path(name: str) -> None:
    """`DATASETS` takes bare paths, with no key for their format, so the path has to tell it."""
    path = os.path.expanduser(name)
    extension = os.path.splitext(path)[1].lower()
    if extension not in (".json", ".txt") or not PathManager.isfile(path):
        return
    if extension == ".json":
        register_coco_instances(name, {}, path, "")
    elif "ImageSets" in path or voc_root(path):  # other text files may be meant for the GPT
        _register(_AnnotationFile(name, path, voc=True))


DatasetCatalog.add_resolver(_resolve_path)


def read_annotations(name: str, image_root: str = "") -> Annotations:
    """Read the data set `name`. `image_root` applies to a COCO file that has none registered."""
    DatasetCatalog.resolve(name)
    entry = DatasetCatalog[name]
    if isinstance(entry, _AnnotationFile):
        return entry.read(os.path.expanduser(image_root))
    with preserved_random_state(seed=0):  # a random split must be the same at every read
        records, metadata = entry(), MetadataCatalog.get(name)
    classes = metadata.get("thing_classes")
    if not classes:
        raise InputError(
            f"{name} is not a detection data set. Name a COCO .json, a Pascal VOC split file, or a "
            f"list of data set dicts with MetadataCatalog.get({name!r}).thing_classes set."
        )
    labels = metadata.get("thing_dataset_id_to_contiguous_id", {})
    own_id = {label: category_id for category_id, label in labels.items()}
    checked = (_checked(name, index, record, len(classes)) for index, record in enumerate(records))
    category_ids = [own_id.get(label, label) for label in range(len(classes))]
    return Annotations(list(classes), category_ids, _with_distinct_ids(name, checked))


def read_test_annotations(name: str, image_root: str = "") -> Annotations:
    """Like `read_annotations`, but a trainer reads a file only once for all its evaluations."""
    DatasetCatalog.resolve(name)
    entry = DatasetCatalog[name]
    if not isinstance(entry, _AnnotationFile):
        return read_annotations(name, image_root)
    annotations, records = once_per_trainer(_read_pickled, entry, os.path.expanduser(image_root))
    return replace(annotations, records=map(pickle.loads, records))


def _read_pickled(entry: _AnnotationFile, image_root: str) -> tuple[Annotations, list[bytes]]:
    """Pickled records take a fraction of the memory, and each reader gets its own copy."""
    annotations = entry.read(image_root)
    return replace(annotations, records=()), [pickle.dumps(one) for one in annotations.records]


def _with_distinct_ids(name: str, records: Iterable[Record]) -> Iterator[Record]:
    first_with: dict[Any, int] = {}
    for index, record in enumerate(records):
        earlier = first_with.setdefault(record["image_id"], index)
        if earlier != index:
            raise InputError(
                f"Samples {earlier} and {index} of {name} have the image_id "
                f"{record['image_id']!r}. Give each its own, or none."
            )
        yield record


def _checked(name: str, index: int, record: Record, num_classes: int) -> Record:
    """Validate a user's data set dict, and fill in its optional fields."""
    if not isinstance(record, dict) or "file_name" not in record:
        raise InputError(f"Sample {index} of {name} must be a dict with a file_name.")
    annotations = record.get("annotations", [])
    for annotation in annotations:
        if not {"bbox", "bbox_mode"} <= annotation.keys() or len(annotation["bbox"]) != 4:
            raise InputError(
                f"Sample {index} of {name}: each annotation needs a bbox of four numbers and a "
                "bbox_mode."
            )
        if annotation.get("category_id") not in range(num_classes):
            raise InputError(
                f"Sample {index} of {name} has the category_id {annotation.get('category_id')!r}. "
                f"It must index thing_classes, from 0 to {num_classes - 1}."
            )
    filled = {"file_name": os.fspath(record["file_name"]), "annotations": annotations}
    return {"image_id": index} | record | filled


def match_classes(name: str, own: Sequence[str], classes: Sequence[str]) -> list[int | None]:
    """For each of the data set's `own` classes, its index in the model's `classes`, or None."""
    label_of = {entry: label for label, entry in enumerate(classes)}
    unknown = [entry for entry in own if entry not in label_of]
    if unknown and len(unknown) == len(own):
        raise InputError(
            f"{name} has the classes {first_few(own)}, but the model's are {first_few(classes)}. "
            "Classes are matched by name, so give them the same names."
        )
    if unknown:
        warn_once(f"{name} has classes that the model cannot predict: {first_few(unknown)}.")
    return [label_of.get(entry) for entry in own]
