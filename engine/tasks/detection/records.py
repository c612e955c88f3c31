"""Reads data sets once per machine, into memory that all its ranks and workers share."""

import gc
import pickle
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from engine import comm
from engine.config import CfgNode
from engine.data import DatasetCatalog, MetadataCatalog, record_summary
from engine.utils import InputError, PathManager, report_progress, shared_memory

from ..vision.images import image_size
from ..vision.model import choose_classes
from ..vision.names import class_labels, first_few
from .annotations import Record, warn_once
from .catalog import match_classes, read_annotations, read_test_annotations
from .formats import FORMATS
from .masks import has_mask

_READ_METADATA = ("thing_classes", "thing_dataset_id_to_contiguous_id")


class PackedRecords:
    """Data set dicts, pickled into one buffer.

    Reading a Python object changes its reference count, so each forked worker would end up with
    its own copy of a list of dicts. Reading this buffer writes to no shared page.

    Attributes:
        classes: the names that each `category_id` indexes.
        is_wide: for each record, whether its image is wider than it is tall.
        summaries: the number of records and the classes of each data set, by name.
    """

    def __init__(self, classes: Sequence[str] = ()) -> None:
        self.classes = list(classes)
        self.is_wide = bytearray()
        self.summaries: dict[str, tuple[int, list[str]]] = {}
        self.buffer: Any = bytearray()
        self._bounds = array("q", [0])

    def append(self, record: Record) -> None:
        self.buffer += pickle.dumps(record, pickle.HIGHEST_PROTOCOL)
        self._bounds.append(len(self.buffer))
        self.is_wide.append(int(record["width"] > record["height"]))

    def __len__(self) -> int:
        return len(self.is_wide)

    def __getitem__(self, index: int) -> Record:
        index = range(len(self))[index]
        return pickle.loads(self.buffer[self._bounds[index] : self._bounds[index + 1]])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"buffer": bytes(self.buffer)}  # for workers that are not forked


# A detector reads its training data to get the classes. It and `build_detection_train_loader` are
# given only a config, so they share the result here. Once the loader has taken the records, an
# entry keeps only the classes.
_training_sets: dict[tuple, PackedRecords] = {}


def model_classes(cfg: CfgNode, fresh: bool = False) -> tuple[str, ...]:
    """The detector's class names; `fresh` reads the data again. All ranks must call this."""

    def of_training_data() -> list[str]:
        if fresh or _key(cfg) not in _training_sets:
            _training_sets.update({k: PackedRecords(v.classes) for k, v in _training_sets.items()})
            _training_sets[_key(cfg)] = training_records(cfg)
        return _training_sets[_key(cfg)].classes

    return choose_classes(cfg, of_training_data)


def training_records(cfg: CfgNode) -> PackedRecords:
    """The concatenated `DATASETS.TRAIN`. All ranks must call this."""
    if not cfg.DATASETS.TRAIN:
        raise InputError(f"DATASETS.TRAIN is empty. Name {FORMATS}.")
    records = _training_sets.get(_key(cfg)) or _read_once(
        cfg, cfg.DATASETS.TRAIN, cfg.MODEL.CLASSES, training=True
    )
    _training_sets[_key(cfg)] = PackedRecords(records.classes)
    return _summarized(records)


def evaluation_records(cfg: CfgNode, names: Sequence[str]) -> PackedRecords:
    """The data sets `names`, labelled with the model's classes. All ranks must call this."""
    known = cfg.MODEL.CLASSES or cfg.DATASETS.TRAIN
    return _summarized(_read_once(cfg, names, model_classes(cfg) if known else (), training=False))


def _summarized(records: PackedRecords) -> PackedRecords:
    """Tell the trainer of records as they are used, since one name may stand for two splits."""
    for name, (size, classes) in records.summaries.items():
        record_summary(name, range(size), {"classes": classes})
    return records


def wants_masks(cfg: CfgNode) -> bool:
    return cfg.MODEL.MASK_ON or cfg.MODEL.META_ARCHITECTURE == "MaskRCNN"


def _key(cfg: CfgNode) -> tuple:
    sources = (*cfg.DATASETS.TRAIN, cfg.DATASETS.IMAGE_ROOT)
    skip_empty = cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
    return sources, tuple(cfg.MODEL.CLASSES), skip_empty, wants_masks(cfg)


@contextmanager
def _gc_disabled() -> Iterator[None]:
    """Reading creates millions of objects and no cycles, so garbage collection only slows it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _read_once(
    cfg: CfgNode, names: Sequence[str], classes: Sequence[str], training: bool
) -> PackedRecords:
    """Read the data sets on each machine's first rank, and share the result or the error."""
    if comm.get_local_size() == 1:
        return _read(cfg, names, classes, training)
    group = comm.get_local_process_group()
    reader, reading = dist.get_global_rank(group, 0), comm.get_local_rank() == 0
    outcome: Any = None
    buffer = bytearray()
    if reading:
        try:
            outcome = _read(cfg, names, classes, training)
            buffer, outcome.buffer = outcome.buffer, b""
        except InputError as error:
            outcome = InputError(str(error))
    outcome, size = comm.broadcast((outcome, len(buffer)), reader, group)
    if isinstance(outcome, InputError):
        raise outcome
    for name in names:  # every rank needs the class metadata that reading has set
        DatasetCatalog.resolve(name)
        known = MetadataCatalog.get(name).as_dict()
        found = {key: value for key, value in known.items() if key in _READ_METADATA}
        vars(MetadataCatalog.get(name)).update(comm.broadcast(found, reader, group))
    memory = shared_memory(size, group)
    if memory is None:
        outcome.buffer = comm.broadcast(buffer, reader, group)
        return outcome
    if reading:
        memory[:] = buffer
    comm.all_gather(None, group)  # a barrier: wait until the buffer is written
    outcome.buffer = memory
    return outcome


@_gc_disabled()
def _read(
    cfg: CfgNode, names: Sequence[str], classes: Sequence[str], training: bool
) -> PackedRecords:
    """Concatenate the data sets. Without `classes`, use theirs in order of appearance."""
    packed = PackedRecords(classes)
    read = read_annotations if training else read_test_annotations
    skip_empty = training and cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS
    for name in names:
        annotations = read(name, cfg.DATASETS.IMAGE_ROOT)
        if not classes:
            known = class_labels(packed.classes, annotations.classes)
            packed.classes += [one for one in annotations.classes if one not in known]
        labels = match_classes(name, annotations.classes, packed.classes)
        stats = _DatasetStats(name)
        for record in annotations.records:
            record = _relabelled(record, labels)
            if stats.add(record, skip_empty):
                packed.append(_with_size(record))
            report_progress()
        stats.check(wants_masks(cfg))
        packed.summaries[name] = (stats.images - stats.skipped, annotations.classes)
    return packed


def _relabelled(record: Record, labels: list[int | None]) -> Record:
    objects = [one | {"category_id": labels[one["category_id"]]} for one in record["annotations"]]
    return record | {"annotations": [one for one in objects if one["category_id"] is not None]}


def _with_size(record: Record) -> Record:
    if record.get("width") and record.get("height"):
        return record
    width, height = image_size(record["file_name"])
    return record | {"height": height, "width": width}


class _DatasetStats:
    """Counts what a data set holds, so that its problems are reported together before training."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.images = self.skipped = self.objects = self.masks = self.crowds = 0
        self.missing: list[str] = []

    def add(self, record: Record, skip_empty: bool) -> bool:
        """Count `record`, and return whether to keep it."""
        self.images += 1
        objects = [one for one in record["annotations"] if not one.get("iscrowd")]
        self.crowds += len(record["annotations"]) - len(objects)
        if skip_empty and not objects:
            self.skipped += 1
            return False
        self.objects += len(objects)
        self.masks += sum(map(has_mask, objects))
        if not PathManager.isfile(record["file_name"]):
            self.missing.append(record["file_name"])
        return not self.missing

    def check(self, needs_masks: bool) -> None:
        name = self.name
        if self.missing:
            raise InputError(
                f"{len(self.missing)} of the {self.images} images of {name} cannot be found: "
                f"{first_few(self.missing)}. Put them there; for a COCO file you can also name "
                "their folder in DATASETS.IMAGE_ROOT."
            )
        if self.crowds and not self.objects:
            raise InputError(
                f"All {self.crowds} objects of {name} are marked as crowds, which are neither "
                "trained on nor scored. Set their iscrowd to 0."
            )
        if self.crowds:
            warn_once(f"{name}: objects marked iscrowd, which are not trained on: {self.crowds}.")
        if self.skipped == self.images:
            raise InputError(f"{name} has no image with objects. Export it with its labels.")
        if needs_masks and self.objects and not self.masks:
            raise InputError(
                f"{name} has boxes but no masks. Export it with its segmentations, or set "
                "MODEL.META_ARCHITECTURE to FasterRCNN."
            )
        if needs_masks and (unmasked := self.objects - self.masks):
            warn_once(f"{name}: objects without a mask fill their box: {unmasked}.")
        if self.skipped:
            warn_once(
                f"{name}: images without objects left out of training: {self.skipped}. To keep "
                "them, set DATALOADER.FILTER_EMPTY_ANNOTATIONS to False."
            )
