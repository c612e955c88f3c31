"""COCO's average precision. faster-coco-eval does the sums; this gives it clean input."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from engine.utils import import_extra, report_progress

from .annotations import Record
from .boxes import BoxMode, box_of
from .masks import has_mask, mask_api, mask_of

METRICS = ("AP", "AP50", "AP75", "APs", "APm", "APl")

# An area outside every size range makes an object one that is neither owed nor penalized, which
# is VOC's "difficult". Calling it a crowd would also excuse each false box that lies inside it.
_IGNORED_AREA = -1.0


def average_precision(
    task: str,
    classes: Sequence[str],
    records: Sequence[Record],
    detections: Sequence[Sequence[dict[str, Any]]],
    max_detections: int = 100,
) -> dict[str, float]:
    """`METRICS`, and `AP-<class>` for each class, from 0 to 100. Without objects, one is NaN.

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
    """A COCO file with ids of our own, because the scorer takes an id of 0 to mean "no match"."""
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
