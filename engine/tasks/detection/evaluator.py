"""The evaluator for detectors that return torchvision's dicts."""

import json
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

from engine import comm
from engine.evaluation import EVALUATOR_REGISTRY, DatasetEvaluator
from engine.utils import InputError, atomic_write

from ..vision.names import class_labels
from .annotations import Annotations, Record
from .boxes import BoxMode
from .catalog import match_classes, read_test_annotations
from .coco_eval import average_precision, scoring_limit
from .masks import encode

logger = logging.getLogger(__name__)

RESULTS_FILE = "coco_instances_results.json"


def to_detections(output: dict[str, Any]) -> list[Record]:
    """Convert one image's output to plain values: `label`, `score`, `bbox`, `segmentation`.

    A `bbox` is [x, y, width, height], and a `segmentation` a run-length code.
    """
    boxes = BoxMode.convert(output["boxes"].cpu().double(), BoxMode.XYXY_ABS, BoxMode.XYWH_ABS)
    columns = {
        "label": output["labels"].tolist(),
        "score": output["scores"].tolist(),
        "bbox": boxes.tolist(),
    }
    if "masks" in output:
        bitmaps = (output["masks"] > 0.5).flatten(0, -3)
        columns["segmentation"] = encode(bitmaps.cpu().numpy())
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return [row for row in rows if row["bbox"][2] > 0 and row["bbox"][3] > 0]


class COCOEvaluator(DatasetEvaluator):
    """Computes COCO's AP on any detection data set, as `{"bbox": {...}, "segm": {...}}`.

    Each input needs its `image_id`. Each output is a dict of `boxes` (x0, y0, x1, y1 in the
    original image), `scores`, `labels` and perhaps `masks`. Label 1 is the first class, as in
    torchvision. If the output names the model's `classes`, they are matched to the data set's by
    name; otherwise the labels are the data set's own.

    Args:
        tasks: `bbox`, `segm` or both. By default `segm` is scored if the outputs have masks.
        distributed: gather all ranks' outputs and score them on rank 0.
        output_dir: where to write `coco_instances_results.json`, in the data set's own ids.
        max_dets_per_image: the detections of each class that count in an image. By default the
            outputs' `max_detections`, if they have it. Otherwise COCO's 100 or, if an image has
            more objects of one class than that, all detections.
        image_root: as `DATASETS.IMAGE_ROOT`.
        use_fast_impl, kpt_oks_sigmas, allow_cached_coco: ignored, for Detectron2 compatibility.
    """

    def __init__(
        self,
        dataset_name: str,
        tasks: Sequence[str] | None = None,
        distributed: bool = True,
        output_dir: str | None = None,
        *,
        max_dets_per_image: int | None = None,
        image_root: str = "",
        use_fast_impl: bool = True,
        kpt_oks_sigmas: Sequence[float] = (),
        allow_cached_coco: bool = True,
    ) -> None:
        tasks = None if isinstance(tasks, Mapping) else tasks  # older scripts pass their config
        if tasks is not None and not set(tasks) <= {"bbox", "segm"}:
            raise InputError(f"COCOEvaluator's tasks are {tasks!r}. List 'bbox', 'segm' or both.")
        self._name, self._tasks, self._distributed = dataset_name, tasks, distributed
        self._output_dir, self._image_root = output_dir, image_root
        self._max_detections = max_dets_per_image
        self.reset()

    def reset(self) -> None:
        self._found: dict[Any, list[Record]] = {}
        self._model_classes: Sequence[str] | None = None
        self._kept: int | None = None
        self._saw_masks = False

    def process(self, inputs: Sequence[Record], outputs: Sequence[dict[str, Any]]) -> None:
        for sample, output in zip(inputs, outputs, strict=True):
            self._found[sample["image_id"]] = to_detections(output)
            self._model_classes = output.get("classes")
            self._kept = output.get("max_detections")
            self._saw_masks |= "masks" in output

    def evaluate(self, img_ids: Sequence[Any] | None = None) -> dict[str, dict[str, float]]:
        """Return the scores over all images, or over `img_ids`. Ranks other than 0 get `{}`."""
        parts = comm.gather(self._found) if self._distributed else [self._found]
        if not parts:
            return {}
        found = {image_id: part[image_id] for part in parts for image_id in part}
        truth = read_test_annotations(self._name, self._image_root)
        wanted = None if img_ids is None else set(img_ids)
        records = [r for r in truth.records if wanted is None or r["image_id"] in wanted]
        if wanted is None and (unknown := found.keys() - {r["image_id"] for r in records}):
            raise InputError(f"{self._name} has no image with the id {unknown.pop()!r}.")
        detections = self._with_categories([found.get(r["image_id"], []) for r in records], truth)
        if self._output_dir:
            self._write(os.path.join(self._output_dir, RESULTS_FILE), truth, records, detections)
        limit = scoring_limit(self._name, records, detections, self._max_detections, self._kept)
        results = {
            task: average_precision(task, truth.classes, records, detections, limit)
            for task in self._tasks or (["bbox", "segm"] if self._saw_masks else ["bbox"])
        }
        self._log(truth.classes, records, results)
        return results

    def _with_categories(self, found: list[list[Record]], truth: Annotations) -> list[list[Record]]:
        """Add each detection's `category_id`, and drop those of classes not in the data set."""
        classes = self._model_classes or truth.classes
        match_classes(self._name, truth.classes, classes)  # warns of those that the model lacks
        index_of = class_labels(truth.classes, classes)
        category_of = {i + 1: index_of[name] for i, name in enumerate(classes) if name in index_of}
        for label in {detection["label"] for detections in found for detection in detections}:
            if not 1 <= label <= len(classes):
                raise InputError(
                    f"The model gave the label {label} on {self._name}. Its labels must run from 1 "
                    f"to {len(classes)}; 0 is the background, as in torchvision."
                )
        return [
            [
                detection
                | {"category_id": category_of[detection["label"]], "bbox_mode": BoxMode.XYWH_ABS}
                for detection in detections
                if detection["label"] in category_of
            ]
            for detections in found
        ]

    @staticmethod
    def _write(
        path: str, truth: Annotations, records: list[Record], detections: list[list[Record]]
    ) -> None:
        entries = [
            {"image_id": record["image_id"], "category_id": truth.category_ids[one["category_id"]]}
            | {key: one[key] for key in ("bbox", "score", "segmentation") if key in one}
            for record, found in zip(records, detections, strict=True)
            for one in found
        ]
        with atomic_write(path) as file:
            file.write(json.dumps(entries, default=lambda numpy_id: numpy_id.item()).encode())

    def _log(self, classes: list[str], records: list[Record], results: dict[str, Any]) -> None:
        counts = Counter(int(one["category_id"]) for r in records for one in r["annotations"])
        rows = [
            (name, counts[label], *(scores[f"AP-{name}"] for scores in results.values()))
            for label, name in enumerate(classes)
            if counts[label]
        ]
        if rows:
            headers = ("class", "objects", *(f"{task} AP" for task in results))
            table = tabulate(rows, headers, floatfmt=".1f", disable_numparse=[0])
            logger.info("AP by class on %s:\n%s", self._name, table)


@EVALUATOR_REGISTRY.register()
def coco(dataset_name: str, output_dir: str | None = None) -> COCOEvaluator:
    """The evaluator of data sets whose `evaluator_type` is `coco`, as it is in Detectron2."""
    return COCOEvaluator(dataset_name, output_dir=output_dir)
