"""Writes the same objects in each annotation format, without the package's code.

An image is `(name, (width, height), objects)`. An object is a dict with a `name` and a `box` of
two corners, a `polygon` or both, and perhaps an `angle` or a `keypoint`. Each writer returns the
path to put in `DATASETS`.
"""

import json
import os

from PIL import Image

from engine.tasks.detection import BoxMode
from engine.tasks.detection.catalog import read_annotations


def save(path, content="", size=(64, 48)):
    """Write a text file, a JSON file or, for an image's extension, a picture of `size`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() in (".jpg", ".png"):
        Image.new("RGB", size, "grey").save(path)
    else:
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return str(path)


def objects_in(name, read=read_annotations):
    """`(image, class, corners)` for each object of a data set."""
    annotations = read(str(name))
    return [
        (
            os.path.basename(record["file_name"]),
            annotations.classes[one["category_id"]],
            [round(x, 2) for x in BoxMode.convert(one["bbox"], one["bbox_mode"], BoxMode.XYXY_ABS)],
        )
        for record in annotations.records
        for one in record["annotations"]
    ]


def _names(images):
    return list(dict.fromkeys(one["name"] for _, _, objects in images for one in objects))


def _pairs(flat):
    return [list(pair) for pair in zip(flat[0::2], flat[1::2], strict=True)]


def coco(root, images):
    names, entries, annotations = _names(images), [], []
    for number, (name, (width, height), objects) in enumerate(images):
        entries.append({"id": number, "file_name": name, "width": width, "height": height})
        for one in objects:
            entry = {"id": len(annotations) + 1, "image_id": number}
            entry["category_id"] = names.index(one["name"])
            entry["attributes"] = {"occluded": False, "rotation": one.get("angle", 0.0)}
            if "box" in one:
                x0, y0, x1, y1 = one["box"]
                entry["bbox"] = [x0, y0, x1 - x0, y1 - y0]
            entry["segmentation"] = [one["polygon"]] if "polygon" in one else []
            entry["keypoints"] = [*one["keypoint"], 2] if "keypoint" in one else []
            annotations.append(entry)
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    content = {"images": entries, "annotations": annotations, "categories": categories}
    return save(root / "labels.json", content)


def voc(root, images):
    def tags(**values):
        return "".join(f"<{tag}>{value}</{tag}>" for tag, value in values.items())

    for name, (width, height), objects in images:
        body = tags(filename=name, size=tags(width=width, height=height))
        for one in objects:
            rotation = tags(attribute=tags(name="rotation", value=one.get("angle", 0.0)))
            fields = tags(name=one["name"], attributes=rotation)
            if "box" in one:
                x0, y0, x1, y1 = one["box"]
                x0, x1 = (x + (x < max(x0, x1)) for x in (x0, x1))  # the first pixel is 1
                y0, y1 = (y + (y < max(y0, y1)) for y in (y0, y1))
                fields += tags(bndbox=tags(xmin=x0, ymin=y0, xmax=x1, ymax=y1))
            if "polygon" in one:
                points = {f"{'xy'[i % 2]}{i // 2 + 1}": v + 1 for i, v in enumerate(one["polygon"])}
                fields += tags(polygon=tags(**points))
            if "keypoint" in one:
                fields += tags(point=tags(x=one["keypoint"][0], y=one["keypoint"][1]))
            body += tags(object=fields)
        save(root / f"Annotations/{name[:-4]}.xml", tags(annotation=body))
    return save(root / "ImageSets/Main/train.txt", "\n".join(name[:-4] for name, _, _ in images))


def yolo(root, images, size=(64, 48)):
    names = _names(images)
    for name, _, objects in images:
        rows = []
        for one in objects:
            x0, y0, x1, y1 = one.get("box", [0] * 4)
            pixels = one.get("polygon") or [(x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0]
            pixels = [*pixels, *one.get("keypoint", ())]
            row = [
                names.index(one["name"]),
                *(f"{v / size[i % 2]:f}" for i, v in enumerate(pixels)),
            ]
            rows.append([*row, *[2] * ("keypoint" in one), *[one.get("angle")] * ("angle" in one)])
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
        save(root / f"labels/{name[:-4]}.txt", text)
    save(root / "train.txt", "\n".join(f"./images/{name}" for name, _, _ in images))
    return save(root / "data.yaml", f"train: train.txt\nval: train.txt\nnames: {json.dumps(names)}")


def labelme(root, images):
    for name, (width, height), objects in images:
        shapes = []
        for one in objects:
            kind = "polygon" if "polygon" in one else "rectangle"
            points = _pairs(one.get("polygon") or one["box"])
            shapes.append({"label": one["name"], "points": points, "shape_type": kind})
            if "keypoint" in one:
                shapes.append({"label": "tip", "points": [one["keypoint"]], "shape_type": "point"})
        content = {"shapes": shapes, "imagePath": f"..\\images\\{name}", "imageData": None}
        content |= {"imageWidth": width, "imageHeight": height}
        save(root / f"annotations/{name[:-4]}.json", content)
    return str(root / "annotations")
