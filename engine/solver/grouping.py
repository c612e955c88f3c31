"""Decides each parameter's rate and weight decay, from its role and `SOLVER.PARAM_GROUPS`."""

import logging
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from engine.parallel.wrappers import named_parameters
from engine.utils import InputError, did_you_mean
from engine.utils.errors import first_few

from .layers import TORCH_NORM_LAYERS, is_norm_layer

logger = logging.getLogger(__name__)

Group = dict[str, Any]
_SETTINGS = ("LR_FACTOR", "WEIGHT_DECAY")
_FIELDS = ("PATTERN", *_SETTINGS)


class GroupRules:
    """The settings that each parameter of `model` gets, whether or not it is frozen.

    Args:
        norm, bias: the settings of these roles. `bias` takes precedence.
        rows: what `match_rows` gives. It takes precedence over the roles.
        base_lr: the rate that a row's factor applies to, unless the role has its own.

    Attributes:
        frozen: the parameters that did not require a gradient when the rules were made.
    """

    def __init__(
        self,
        model: nn.Module,
        norm: Mapping[str, float],
        bias: Mapping[str, float],
        rows: Mapping[nn.Parameter, Mapping[str, Any]],
        base_lr: float,
    ) -> None:
        self.frozen = {p for p in model.parameters() if not p.requires_grad}
        self._settings: dict[nn.Parameter, Group] = {}
        self._settings_in_0_1: dict[nn.Parameter, Group] = {}
        for module in model.modules():
            for name, parameter in module.named_parameters(recurse=False):
                for table, is_norm in (
                    (self._settings, is_norm_layer(module)),
                    (self._settings_in_0_1, isinstance(module, TORCH_NORM_LAYERS)),
                ):
                    role = {**(norm if is_norm else {}), **(bias if name == "bias" else {})}
                    table.setdefault(parameter, _with_row(role, rows.get(parameter, {}), base_lr))

    def groups(self, parameters: Iterable[nn.Parameter], as_in_0_1: bool = False) -> list[Group]:
        """Group those of `parameters` that are the model's by their settings, in its order.

        Args:
            as_in_0_1: recognize only torch's own normalization layers, as version 0.1 did.
        """
        wanted, groups = set(parameters), dict[Any, Group]()
        for parameter, settings in (self._settings_in_0_1 if as_in_0_1 else self._settings).items():
            if parameter in wanted:
                key = tuple(sorted(settings.items()))
                groups.setdefault(key, {"params": [], **settings})["params"].append(parameter)
        return list(groups.values())


def _with_row(role: Group, row: Mapping[str, Any], base_lr: float) -> Group:
    """The name keeps a row's parameters in a group of their own, whatever its values are."""
    settings = role | ({"name": row["name"]} if row else {})
    if "LR_FACTOR" in row:
        settings["lr"] = role.get("lr", base_lr) * row["LR_FACTOR"]
    if "WEIGHT_DECAY" in row:
        settings["weight_decay"] = row["WEIGHT_DECAY"]
    return settings


def match_rows(rows: Sequence[Mapping[str, Any]], model: nn.Module) -> dict[nn.Parameter, Group]:
    """Return the fields that the rows of `SOLVER.PARAM_GROUPS` give each parameter, and a `name`.

    Each field comes from the first row that has it and matches the parameter.
    """
    parameters, found = named_parameters(model) if rows else {}, dict[nn.Parameter, Group]()
    for row in rows:
        fields, pattern = _checked_fields(row), str(row["PATTERN"])
        names = _matching(pattern, parameters)
        if not names:
            parts = {part for name in parameters for part in name.split(".")}
            raise InputError(
                f"SOLVER.PARAM_GROUPS has the PATTERN {pattern!r}, which matches no parameter."
                f"{did_you_mean(pattern, [*parts, *parameters])} The model has "
                f"{first_few(parameters)}."
            )
        affected = [name for name in names if fields.keys() - found.get(parameters[name], {})]
        if not affected:
            raise InputError(
                f"The row {pattern!r} of SOLVER.PARAM_GROUPS has no effect, since earlier rows set "
                "the same for all of its parameters. Move it before them."
            )
        for parameter in {parameters[name] for name in affected}:
            earlier = found.get(parameter, {})
            name = f"{earlier['name']}+{pattern}" if earlier else pattern
            found[parameter] = fields | earlier | {"name": name}
        logger.info("SOLVER.PARAM_GROUPS: %s applies to %s.", pattern, first_few(affected))
    return found


def _checked_fields(row: Mapping[str, Any]) -> dict[str, float]:
    for field in row.keys() - _FIELDS:
        raise InputError(
            f"A row of SOLVER.PARAM_GROUPS has the unknown field {field}."
            f"{did_you_mean(str(field).upper(), _FIELDS)} The fields are {', '.join(_FIELDS)}."
        )
    fields = {field: row[field] for field in _SETTINGS if row.get(field) is not None}
    if row.get("PATTERN") in (None, "") or not fields:
        raise InputError(
            f"SOLVER.PARAM_GROUPS has the row {dict(row)}. Give it a PATTERN, and an LR_FACTOR or "
            "a WEIGHT_DECAY."
        )
    for field, value in fields.items():
        if type(value) not in (int, float) or not 0 <= value < math.inf:
            raise InputError(
                f"{field} is {value!r} in the row {row['PATTERN']!r} of SOLVER.PARAM_GROUPS. Use a "
                "number from 0 up."
            )
    return {field: float(value) for field, value in fields.items()}


def _matching(pattern: str, names: Collection[str]) -> list[str]:
    """Match whole parts of names with wildcards or, if that finds none, as a regular expression."""
    if matches := [name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")]:
        return matches
    with suppress(re.error):
        return [name for name in names if re.search(pattern, name)]
    return []
