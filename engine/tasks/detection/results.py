"""Scoring a COCO results file against an annotation file."""

import os

from engine.utils import InputError

from .annotations import Record, Repairs
from .boxes import BoxMode
from .coco import CocoFile
from .coco_entries import EntryError, IdTable, field, numbers, read_json, read_shape
from .masks import has_mask
from .scoring import average_precision


def evaluate_coco_results(
    annotations_json: str | os.PathLike, results_json: str | os.PathLike
) -> dict[str, dict[str, float]]:
    """COCO's scores, as `{"bbox": {"AP": 0..100, ...}}`, with `"segm"` too if there are masks.

    Both files get the repairs that training data gets. The images need not be present.
    """
    annotations_json = os.fspath(annotations_json)
    truth = CocoFile(annotations_json)
    records = list(truth.records())
    detections = _read_results(os.fspath(results_json), truth, records)
    tasks = ["bbox"]
    if any(has_mask(detection) for found in detections for detection in found):
        tasks.append("segm")
        for record, found in zip(records, detections, strict=True):
            if "height" not in record and (found or record["annotations"]):
                raise InputError(
                    f"Masks cannot be scored without the size of {record['file_name']}. Give its "
                    f"width and height in {annotations_json}, or put the image there."
                )
    return {task: average_precision(task, truth.classes, records, detections) for task in tasks}


def _read_results(path: str, truth: CocoFile, records: list[Record]) -> list[list[Record]]:
    """The detections of each record."""
    content = read_json(path)
    entries = content.get("annotations") if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise InputError(f"{path} is no COCO results file, which is a list of detections.")
    images = IdTable("image_id", ((record["image_id"], i) for i, record in enumerate(records)))
    detections: list[list[Record]] = [[] for _ in records]
    repairs = Repairs()
    for index, entry in enumerate(entries):
        try:
            position = images.find(entry, repairs)
            record = records[position]
            size = (record["height"], record["width"]) if "height" in record else None
            if shape := read_shape(entry, size, repairs):
                shape["bbox_mode"] = BoxMode.XYWH_ABS
                shape["category_id"] = truth.label_of(entry, repairs)
                shape["score"] = numbers([field(entry, "score")], "score")[0]
                detections[position].append(shape)
        except EntryError as error:
            raise InputError(f"{path}, entry {index}: {error}") from None
    repairs.report(path)
    return detections
