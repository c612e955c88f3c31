"""Computes COCO's average precision with faster-coco-eval, from records or from files."""

import logging
import math
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.data import once_per_trainer
from engine.utils import InputError, import_extra, report_progress

from .annotations import Record, Repairs
from .boxes import BoxMode, box_of
from .coco import CocoFile
from .entries import EntryError, IdTable, field, numbers, read_json, size_of
from .masks import has_mask, mask_api, mask_of
from .repairs import read_shape

logger = logging.getLogger(__name__)

METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")
COCO_LIMIT = 100  # the detections of each class that COCO scores in an image

# An object whose area is outside every size range is ignored, as VOC's "difficult" requires.
# Marking it as a crowd would also ignore every false positive inside it.
_IGNORED_AREA = -1.0


def evaluate_coco_results(
    annotations_json: str | os.PathLike,
    results_json: str | os.PathLike,
    *,
    max_dets_per_image: int | None = None,
) -> dict[str, dict[str, float]]:
    """Score a COCO results file against an annotation file.

    Returns `{"bbox": {"AP": 0..100, ...}}`, and also `"segm"` if the results have masks. Both
    files are repaired like training data. The images need not be present. `max_dets_per_image` is
    as in `COCOEvaluator`.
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
    limit = scoring_limit(annotations_json, records, detections, max_dets_per_image)
    return {t: average_precision(t, truth.classes, records, detections, limit) for t in tasks}


def scoring_limit(
    name: str,
    records: Sequence[Record],
    detections: Sequence[Sequence[Record]],
    scored: int | None = None,
    kept: int | None = None,
) -> int:
    """How many detections of each class to score in an image. Warn if it has more objects.

    Args:
        scored: the user's choice, if any.
        kept: how many detections of all classes the model keeps, if that is known.
    """
    if scored is not None and scored < 0:
        raise InputError(f"max_dets_per_image is {scored}. Give a number above 0, or None.")
    objects = [Counter(_classes_to_find(record)) for record in records]
    of_one_class = max((count for counts in objects for count in counts.values()), default=0)
    of_all_classes = max((counts.total() for counts in objects), default=0)
    found = max(map(len, detections), default=0)
    scored = scored or kept or (max(found, COCO_LIMIT) if of_one_class > COCO_LIMIT else COCO_LIMIT)
    kept = kept or max(found, min(scored, COCO_LIMIT))
    if of_all_classes > kept or of_one_class > scored:
        cause = f"{of_all_classes} objects, but no image has more than {kept} detections"
        if of_all_classes <= kept:
            cause = f"{of_one_class} objects of one class, but only {scored} detections are scored"
        once_per_trainer(
            logger.warning,
            f"An image of {name} has {cause}, which may lower the AP. Set "
            "TEST.DETECTIONS_PER_IMAGE, and max_dets_per_image if you pass it, to more than "
            f"{of_all_classes}.",
        )
    return scored


def _classes_to_find(record: Record) -> list[int]:
    objects = record.get("annotations", ())
    return [int(o["category_id"]) for o in objects if not (o.get("iscrowd") or o.get("difficult"))]


def _read_results(path: str, truth: CocoFile, records: list[Record]) -> list[list[Record]]:
    """The detections of each record."""
    content = read_json(path)
    entries = content.get("annotations") if isinstance(content, dict) else content
    if not isinstance(entries, list):
        raise InputError(f"{path} is not a COCO results file, which is a list of detections.")
    images = IdTable("image_id", (record["image_id"] for record in records))
    detections: list[list[Record]] = [[] for _ in records]
    repairs = Repairs()
    for index, entry in enumerate(entries):
        try:
            position = images.find(entry, repairs)
            if shape := read_shape(entry, size_of(records[position]), repairs):
                shape["category_id"] = truth.label_of(entry, repairs)
                shape["score"] = numbers([field(entry, "score")], "score")[0]
                detections[position].append(shape)
        except EntryError as error:
            raise InputError(f"{path}, entry {index}: {error}") from None
    repairs.report(path)
    return detections


def average_precision(
    task: str,
    classes: Sequence[str],
    records: Sequence[Record],
    detections: Sequence[Sequence[dict[str, Any]]],
    max_detections: int = COCO_LIMIT,
) -> dict[str, float]:
    """`METRICS`, and `AP-<class>` for each class, from 0 to 100. A score with no objects is NaN.

    Args:
        task: `bbox` or `segm`.
        detections: for each record, annotations like its own, with a `score` each.
    """
    library = import_extra("faster_coco_eval", "vision")
    truth = _as_coco(task, classes, records, [record.get("annotations", ()) for record in records])
    found = _as_coco(task, classes, records, detections)
    scorer = library.COCOeval_faster(
        library.COCO(truth), library.COCO(found), task, print_function=lambda *_: report_progress()
    )
    scorer.params.maxDets = sorted({1, min(10, max_detections), max_detections})
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    scores = {name: _percent(value) for name, value in zip(METRICS, scorer.stats, strict=False)}
    precision = scorer.eval["precision"]  # by IoU, recall, class, size and limit on detections
    for label, name in enumerate(classes):
        scores[f"AP-{name}"] = _percent(np.mean(precision[:, :, label, 0, -1]))
    return scores


def _percent(value: float) -> float:
    return math.nan if value < 0 else 100 * float(value)


def _as_coco(
    task: str,
    classes: Sequence[str],
    records: Sequence[Record],
    objects: Sequence[Sequence[Record]],
) -> dict[str, Any]:
    """A COCO dict with ids from 1, because the scorer treats an id of 0 as "no match"."""
    images = []
    entries: list[dict[str, Any]] = []
    for image_id, (record, annotations) in enumerate(zip(records, objects, strict=True), start=1):
        height, width = record.get("height", 0), record.get("width", 0)
        images.append({"id": image_id, "height": height, "width": width})
        for annotation in annotations:
            entry = _entry(task, annotation, height, width)
            entries.append(entry | {"id": len(entries) + 1, "image_id": image_id})
        report_progress()
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(classes)]
    return {"images": images, "categories": categories, "annotations": entries}


def _entry(task: str, annotation: Record, height: int, width: int) -> dict[str, Any]:
    box = box_of(annotation, BoxMode.XYWH_ABS)
    entry = {
        "category_id": int(annotation["category_id"]) + 1,
        "iscrowd": int(annotation.get("iscrowd", 0)),
        "bbox": box,
        "area": float(annotation.get("area") or box[2] * box[3]),
    }
    if "score" in annotation:
        entry["score"] = annotation["score"]
    # COCO sizes a true object by its mask in both tasks, but a detection by what is being scored.
    sized_by_mask = "score" not in annotation and has_mask(annotation) and height > 0
    if task == "segm" or (sized_by_mask and not annotation.get("area")):
        entry["segmentation"] = mask_of(annotation, height, width)
        entry["area"] = float(annotation.get("area") or mask_api().area(entry["segmentation"]))
    if annotation.get("difficult"):
        entry["area"] = _IGNORED_AREA
    return entry
