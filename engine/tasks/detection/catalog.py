"""Registers detection data sets in the catalog, and reads them from it."""

import os
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.data import DatasetCatalog, MetadataCatalog, once_per_trainer
from engine.utils import InputError, preserved_random_state

from ..vision.names import class_labels, first_few
from .annotations import Annotations, Record, Repairs, warn_once
from .boxes import BoxMode
from .coco import read_coco
from .entries import errors_at
from .formats import FORMATS, Source, read_folder, recognize
from .repairs import repaired_dict, with_objects
from .voc import read_voc
from .yolo import read_yolo


@dataclass(frozen=True)
class _AnnotationFile:
    """A catalog entry that can also yield its records one at a time, to save memory."""

    name: str
    source: Source
    image_root: str = ""
    class_names: tuple[str, ...] | None = None

    def read(self, image_root: str = "") -> Annotations:
        kind, path, split = self.source
        if kind == "coco":
            annotations = read_coco(path, self.image_root or image_root)
        elif kind == "voc":
            annotations = read_voc(path, self.class_names)
        elif kind == "yolo":
            annotations = read_yolo(path, split or "train")
        else:
            annotations = read_folder(path)
        _set_class_metadata(self.name, annotations)
        return annotations

    def select_split(self, training: bool) -> "_AnnotationFile":
        split = self.source.split or ("train" if training else "val")
        is_yolo = self.source.kind == "yolo"
        return replace(self, source=self.source._replace(split=split)) if is_yolo else self

    def __call__(self) -> list[Record]:
        if self.source.kind == "yolo" and not self.source.split:
            warn_once(
                f"DatasetCatalog.get({self.name!r}) gives the train split. To get another, name it "
                f"as in {self.source.path}:val."
            )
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
    path, root = os.fspath(json_file), os.fspath(image_root)
    entry = _AnnotationFile(name, Source("coco", path), root)
    _register(entry, **{"json_file": path, "image_root": root, **metadata})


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
    names = None if class_names is None else tuple(class_names)
    entry = _AnnotationFile(name, Source("voc", path), class_names=names)
    _register(entry, dirname=dirname, split=split, year=year, **known)


def _resolve_path(name: str) -> None:
    """`DATASETS` takes bare paths, with no key for their format, so the path has to tell it."""
    source = recognize(name)
    if source and source.kind == "coco":
        register_coco_instances(name, {}, source.path, "")
    elif source:
        _register(_AnnotationFile(name, source))


DatasetCatalog.add_resolver(_resolve_path, FORMATS)


def _annotation_file(name: str, training: bool) -> _AnnotationFile | None:
    DatasetCatalog.resolve(name)
    entry = DatasetCatalog[name]
    # Any folder with images in its subfolders is registered as a folder of class folders.
    if MetadataCatalog.get(name).get("evaluator_type") == "ClassificationEvaluator":
        source = once_per_trainer(recognize, name)
        if source is None:
            raise InputError(f"{name} is not a detection data set. Name {FORMATS}.")
        entry = _AnnotationFile(name, source)
    return entry.select_split(training) if isinstance(entry, _AnnotationFile) else None


def read_annotations(name: str, image_root: str = "") -> Annotations:
    """Read `name` for training. `image_root` applies to a COCO file that has none registered."""
    entry = _annotation_file(name, training=True)
    return entry.read(os.path.expanduser(image_root)) if entry else _read_dicts(name)


def read_test_annotations(name: str, image_root: str = "") -> Annotations:
    """Read `name` for evaluation. A trainer reads a file only once for all its evaluations."""
    entry = _annotation_file(name, training=False)
    if entry is None:
        return _read_dicts(name)
    annotations, records = once_per_trainer(_read_pickled, entry, os.path.expanduser(image_root))
    return replace(annotations, records=map(pickle.loads, records))


def _read_pickled(entry: _AnnotationFile, image_root: str) -> tuple[Annotations, list[bytes]]:
    """Pickled records take a fraction of the memory, and each reader gets its own copy."""
    annotations = entry.read(image_root)
    return replace(annotations, records=()), [pickle.dumps(one) for one in annotations.records]


def _read_dicts(name: str) -> Annotations:
    with preserved_random_state(seed=0):  # a random split must be the same at every read
        records, metadata = DatasetCatalog[name](), MetadataCatalog.get(name)
    classes = metadata.get("thing_classes")
    if not classes:
        raise InputError(
            f"{name} is not a detection data set. Name {FORMATS}; or register a list of data set "
            f"dicts, and set MetadataCatalog.get({name!r}).thing_classes."
        )
    labels = metadata.get("thing_dataset_id_to_contiguous_id", {})
    own_id = {label: category_id for category_id, label in labels.items()}
    category_ids = [own_id.get(label, label) for label in range(len(classes))]
    return Annotations(list(classes), category_ids, _repaired_dicts(name, records, classes))


def _repaired_dicts(name: str, records: Iterable[Record], classes: list[str]) -> Iterator[Record]:
    first_with: dict[Any, int] = {}
    repairs, label_of = Repairs(), class_labels(classes, classes)
    for index, given in enumerate(records):
        record = _checked(name, index, given, len(classes))
        earlier = first_with.setdefault(record["image_id"], index)
        if earlier != index:
            raise InputError(
                f"Samples {earlier} and {index} of {name} have the image_id "
                f"{record['image_id']!r}. Give each its own, or none."
            )
        objects = [
            one | {"category_id": label_of[classes[int(one["category_id"])]]}
            for one in record["annotations"]
        ]
        # Boxes in the other modes are meant for a mapper of the user's own.
        if all(one["bbox_mode"] in (BoxMode.XYXY_ABS, BoxMode.XYWH_ABS) for one in objects):
            with errors_at(f"Sample {index} of {name}"):
                record = with_objects(record, [repaired_dict(o, repairs) for o in objects], repairs)
        yield record
    repairs.report(name)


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
    label_of = class_labels(classes, own)
    unknown = [entry for entry in own if entry not in label_of]
    if unknown and len(unknown) == len(own):
        raise InputError(
            f"{name} has the classes {first_few(own)}, but the model's are {first_few(classes)}. "
            "Classes are matched by name, so give them the same names."
        )
    if unknown:
        warn_once(f"{name} has classes that the model cannot predict: {first_few(unknown)}.")
    return [label_of.get(entry) for entry in own]
