"""Runs a predictor on image files, and writes the predictions."""

import json
import logging
import os
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from engine.utils import InputError, atomic_write

from ..vision.images import find_images, read_image
from ..vision.names import first_few
from ..vision.predictor import DefaultPredictor
from ..vision.visualizer import draw
from .evaluator import to_detections

logger = logging.getLogger(__name__)

PREDICTIONS_FILE = "predictions.json"
_PICTURE_SUFFIX = ".predicted.jpg"


def write_predictions(
    predictor: DefaultPredictor,
    inputs: Sequence[str],
    output_dir: str,
    *,
    threshold: float = 0.5,
    pictures: bool = True,
) -> list[dict[str, Any]]:
    """Predict on image files and folders of them, and return the entries of `predictions.json`.

    An unreadable image raises an `InputError` only after the other predictions are written.

    Args:
        threshold: detections with a lower score are left out.
        pictures: also write each image with the result drawn on it.
    """
    if not 0 <= threshold <= 1:
        raise InputError(f"The threshold is {threshold}. Give a score from 0 to 1.")
    paths = _image_paths(inputs)
    common = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in paths])
    entries, failures = [], []
    for path in tqdm(paths, unit="image", disable=None):
        try:
            image = read_image(path, pixel_range=predictor.cfg.INPUT.PIXEL_RANGE)
        except InputError as error:
            failures.append(str(error))
            continue
        output = _best(predictor(image), threshold)
        entry: dict[str, Any] = {"file_name": path, "width": image.width, "height": image.height}
        if pictures:
            entry["picture"] = os.path.relpath(path, common) + _PICTURE_SUFFIX
            with atomic_write(os.path.join(output_dir, entry["picture"])) as file:
                draw(image, output).save(file, "JPEG", quality=92)
        entries.append(entry | _to_json(output))
    if entries:
        target = os.path.join(output_dir, PREDICTIONS_FILE)
        with atomic_write(target) as file:
            lines = ",\n".join(json.dumps(entry, ensure_ascii=False) for entry in entries)
            file.write(f"[\n{lines}\n]\n".encode(errors="backslashreplace"))
        logger.info("Wrote predictions for %d of %d images to %s", len(entries), len(paths), target)
    if any("INPUT.PIXEL_RANGE" in failure for failure in failures):
        failures.append("hookline-predict reads INPUT.PIXEL_RANGE from the run's config.yaml.")
    if failures:
        raise InputError("\n".join(failures))
    return entries


def _image_paths(inputs: Sequence[str]) -> list[str]:
    if missing := [path for path in inputs if not os.path.exists(path)]:
        raise InputError(f"There is no image or folder at {first_few(missing)}.")
    found = [
        file for path in inputs for file in (find_images(path) if os.path.isdir(path) else [path])
    ]
    paths = [path for path in dict.fromkeys(found) if not path.endswith(_PICTURE_SUFFIX)]
    if not paths:
        raise InputError(f"There are no images in {first_few(inputs)}.")
    return paths


def _best(output: dict[str, Any], threshold: float) -> dict[str, Any]:
    """A detector's output above `threshold`, or a classifier's best five."""
    kept = output["scores"] >= threshold if "boxes" in output else slice(5)
    return {key: value[kept] if torch.is_tensor(value) else value for key, value in output.items()}


def _to_json(output: dict[str, Any]) -> dict[str, Any]:
    classes = output["classes"]
    if "boxes" in output:
        found = to_detections(output)
        return {"objects": [{"class": classes[one.pop("label") - 1]} | one for one in found]}
    ranked = zip(output["labels"].tolist(), output["scores"].tolist(), strict=True)
    return {"classes": [{"class": classes[label], "score": score} for label, score in ranked]}
