"""Checks that all ranks have the same config, data sets and model. All must call each check."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate
from torch import nn

from engine import comm
from engine.checkpoint.classes import classes_of
from engine.config import CfgNode, differences, flatten
from engine.config.keys import KEYS
from engine.data.summaries import DatasetSummary
from engine.utils import InputError
from engine.utils.file_io import is_remote

_MOST_ROWS = 10
_LONGEST_VALUE = 100
# Keys that a script has added to the config without defining them.
_PER_MACHINE_NAME = re.compile(r"(^|[._])(RANK|DEVICE|GPU|GPU_ID|NUM_WORKERS|DIR|ROOT|PATH|FILE)$")


def check_configs(cfg: CfgNode) -> None:
    """Refuse configs that differ in more than paths and the settings of one machine."""
    if comm.get_world_size() == 1:
        return
    # A key that was defined after `get_cfg` is absent until it is used.
    values = {name: key.default_value() for name, key in KEYS.items() if not key.free_form}
    values |= flatten(cfg)
    for key in ("DATASETS.TRAIN", "DATASETS.TEST"):  # shards may have different names
        values[f"entries in {key}"] = len(values.pop(key))
    _require_same(
        "configs",
        {key: _with_paths(value) for key, value in values.items() if not _is_per_machine(key)},
        "Start every machine with the same config and overrides. A key of your own may differ if "
        "it is defined with define_key(..., per_machine=True).",
    )


def check_datasets(key: str, names: Sequence[str], loaded: Mapping[str, DatasetSummary]) -> None:
    """Refuse data sets whose names, sizes or classes differ. Only loaded ones have the last two."""
    values: dict[str, Any] = {}
    for position, name in enumerate(names):
        summary, label = loaded.get(name), f"{key}[{position}]" if len(names) > 1 else key
        is_shard = summary and summary.is_shard
        values[label] = "(a shard)" if is_shard else _with_paths(name)
        if summary:
            values[f"{label}: classes"] = _by_label(summary.classes)
            values[f"{label}: samples"] = None if is_shard else summary.size
    _require_same(
        "data sets",
        values,
        "Give every machine the same data. If a data set holds only its rank's samples, set its "
        "attribute is_shard = True.",
        only_common=True,
    )


def check_models(model: nn.Module) -> None:
    """Refuse models whose parameters or classes differ. Call this before they are distributed."""
    values: dict[str, Any] = {
        name: "(lazy)" if nn.parameter.is_lazy(parameter) else tuple(parameter.shape)
        for name, parameter in model.named_parameters()
    }
    if classes := classes_of(model):
        values["classes"] = _by_label(classes)
    _require_same("models", values, "Give every machine the same code, libraries and data.")


def _by_label(classes: Sequence[Any]) -> dict[int, str]:
    return dict(enumerate(map(str, classes)))


def _require_same(what: str, own: dict[str, Any], cure: str, only_common: bool = False) -> None:
    on_rank_0 = comm.broadcast(own)
    if only_common:
        common = own.keys() & on_rank_0.keys()
        own, on_rank_0 = ({key: each[key] for key in common} for each in (own, on_rank_0))
    rows = [[str(cell)[:_LONGEST_VALUE] for cell in row] for row in differences(on_rank_0, own)]
    for rank, (shown, count) in enumerate(comm.all_gather((rows[:_MOST_ROWS], len(rows)))):
        if shown:
            table = tabulate(shown, ["", "rank 0", f"rank {rank}"], disable_numparse=True)
            more = f"\nand {count - len(shown)} more." if count > len(shown) else ""
            raise InputError(f"Ranks 0 and {rank} have different {what}.\n{table}{more}\n{cure}")


def _is_per_machine(key: str) -> bool:
    return KEYS[key].per_machine if key in KEYS else bool(_PER_MACHINE_NAME.search(key.upper()))


class _Path(str):
    """Equals any other path, since each machine may keep its files elsewhere."""

    __hash__ = None  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Path) or super().__eq__(other) is True


def _with_paths(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_paths(item) for item in value]
    if isinstance(value, str):
        is_path = value.startswith(("/", "~/", "./", "../")) or is_remote(value)
        return _Path(value) if is_path or os.path.exists(value) else value
    return value
