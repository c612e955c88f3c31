"""COCO-sized annotations. With `-m slow -s` this prints the figures of docs/vision.md."""

import json
import multiprocessing
import random
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from engine.config import get_cfg
from engine.tasks.detection import build_detection_train_loader

MB, BATCH = 1e6, 200


def write_annotations(folder, images):
    """7.5 boxes an image. No masks: the smaller the annotations, the stricter a share of them."""
    rng, path = random.Random(0), folder / f"{images}.json"
    for number in range(1000):
        (folder / f"{number:012}.jpg").touch()
    boxes = [str([round(rng.uniform(1, 300), 2) for _ in range(4)]) for _ in range(997)]
    categories = json.dumps([{"id": n, "name": f"class {n}"} for n in range(80)])
    with path.open("w") as file:
        file.write(f'{{"categories": {categories}, "images": [')
        file.writelines(
            f'{"," * (n > 0)}{{"id": {n}, "file_name": "{n % 1000:012}.jpg", '
            f'"width": {400 + n % 200}, "height": 480}}'
            for n in range(images)
        )
        file.write('], "annotations": [')
        file.writelines(
            f'{"," * (n > 0)}{{"id": {n + 1}, "image_id": {n * 7919 % images}, "iscrowd": 0, '
            f'"category_id": {n % 80}, "bbox": {boxes[n % 997]}, "area": {n % 9000}.5}}'
            for n in range(images * 15 // 2)
        )
        file.write("]}")
    return path


def count_objects(record):
    return len(record["annotations"])


def peak_memory():
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


def load_and_read_an_epoch(path):
    multiprocessing.set_start_method("fork", force=True)
    cfg = get_cfg()
    cfg.merge_from_list(["DATASETS.TRAIN", [str(path)], "SOLVER.IMS_PER_BATCH", BATCH, "SEED", 0])
    me = psutil.Process()
    before, start = me.memory_info().rss, time.process_time()
    loader = build_detection_train_loader(cfg, count_objects, num_workers=4)
    figures = {
        "seconds": time.process_time() - start,
        "file MB": path.stat().st_size / MB,
        "peak MB": (peak_memory() - before) / MB,
        "held MB": (me.memory_info().rss - before) / MB,
        "packed MB": len(loader.dataset.buffer) / MB,
    }
    batches = iter(loader)
    objects = sum(sum(next(batches)) for _ in range(4))
    private = {worker: worker.memory_full_info().uss for worker in me.children()}
    objects += sum(sum(next(batches)) for _ in range(len(loader.dataset) // BATCH - 4))
    assert len(private) == 4 and objects == len(loader.dataset) * 7.5
    figures["worker MB"] = max(worker.memory_full_info().uss for worker in private) / MB
    figures["worker growth MB"] = max(w.memory_full_info().uss - private[w] for w in private) / MB
    return figures


def measure(folder, images):
    """In a new interpreter: a fork would reuse, unseen, what earlier tests have freed."""
    path = write_annotations(folder, images)
    figures = json.loads(subprocess.check_output([sys.executable, __file__, path]))
    path.unlink()
    print(images, "images:", {name: round(value, 1) for name, value in figures.items()})
    return figures


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(120_000,), (120_000, 1_200_000)], ids=["coco", "tenfold"])
def test_cost_is_in_proportion_and_workers_copy_nothing(tmp_path, sizes):
    runs = [measure(tmp_path, images) for images in sizes]
    for figures in runs:
        assert figures["worker growth MB"] < 0.1 * figures["packed MB"]
        assert figures["worker MB"] < 0.5 * figures["packed MB"]  # it copied nothing at its start
    for larger in runs[1:]:
        for cost in ("peak MB", "held MB"):
            assert larger[cost] < 11 * runs[0][cost]


if __name__ == "__main__":
    print(json.dumps(load_and_read_an_epoch(Path(sys.argv[1]))))
