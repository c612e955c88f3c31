"""Follows an optimizer's parameter groups through a run, and restores them on a resume."""

import logging
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from engine.parallel.optimizer_state import local_optimizer, parameters_of, saved_groups
from engine.utils import InputError
from engine.utils.errors import first_few

from .compatibility import is_fused_by_default
from .grouping import Group
from .optimizers import complete_groups, default_groups, regroup, rules_of

logger = logging.getLogger(__name__)

ADVICE = "Undo the change or, to keep only the weights, start a new run with MODEL.WEIGHTS."
_IMPLEMENTATION = ("fused", "foreach", "capturable")
_SET_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr")


class GroupHistory:
    """Records what each group of `optimizer` was built with, and which groups were added later.

    Until `stop`, it replaces the optimizer's `add_param_group` with one that skips the parameters
    of restored groups, so that a hook may add its group again after a resume.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._reference = weakref.ref(optimizer)
        self._built = [_settings(g) | {"params": list(g["params"])} for g in optimizer.param_groups]
        # For each group. A user's added group has only the settings that it took from the defaults.
        self._built_with = [_settings(group) for group in optimizer.param_groups]
        self._built_count = len(self._built)
        self._has_names = "param_names" in optimizer.param_groups[0]
        self._unfrozen: list[int] = []  # the groups that `add_unfrozen` added
        self._restored: set[torch.Tensor] = set()
        self._as_in_0_1 = False
        self._has_started = self._is_adding = False
        self._own_groups = local_optimizer(optimizer).param_groups  # a load replaces the list
        # In a notebook, an earlier trainer may have left its final rates in the same optimizer.
        self._left_by_training = vars(local_optimizer(optimizer)).get("_left_by_training", [])
        self._intercept()

    @property
    def _optimizer(self) -> Any:
        return self._reference()

    def _intercept(self) -> None:
        for each in {self._optimizer, local_optimizer(self._optimizer)}:
            vars(each)["add_param_group"] = self._add_users_group

    def stop(self) -> None:
        """Give the optimizer its own `add_param_group` back. Call this when training ends."""
        for each in {self._optimizer, local_optimizer(self._optimizer)}:
            vars(each).pop("add_param_group", None)
        mark_as_trained(self._optimizer)

    def start(self) -> None:
        """Call this when training or a load begins, to note what a scheduler put in the groups."""
        self._intercept()
        if self._has_started:
            return
        self._has_started = True
        groups = self._optimizer.param_groups
        for built, record, group in zip(self._built, self._built_with, groups, strict=False):
            built |= _scheduler_settings(group)
            record |= _scheduler_settings(group)

    # Adding groups

    def _add_users_group(self, param_group: Group) -> None:
        optimizer = self._optimizer
        if self._is_adding:  # ZeRO passes this rank's share on
            local = local_optimizer(optimizer)
            return type(local).add_param_group(local, param_group)
        given = param_group["params"]
        if not isinstance(given, set):  # torch refuses a set
            entries = [given] if isinstance(given, torch.Tensor) else list(given)
            new = [entry for entry in entries if _tensor_of(entry) not in self._restored]
            if entries and not new:
                return None
            param_group["params"] = new
        held = {p for index in self._unfrozen for p in optimizer.param_groups[index]["params"]}
        if not held.isdisjoint(map(_tensor_of, param_group["params"])):
            raise InputError(
                "These parameters joined the default optimizer when they were unfrozen, so "
                "add_param_group cannot add them. Call it before the first step that trains them."
            )
        own = set(param_group)
        for group in complete_groups(optimizer, param_group):
            self._add(group, {k: v for k, v in _settings(group).items() if k not in own})

    def add_unfrozen(self, parameters: Collection[nn.Parameter]) -> None:
        """Add those of `parameters` that `build_optimizer` left out because they were frozen."""
        optimizer = self._optimizer
        if (rules := rules_of(optimizer)) is None:
            return
        for group in default_groups(optimizer, rules.frozen & {*parameters}, self._as_in_0_1):
            if group.get("fused") and not is_fused_by_default(group["params"]):
                group["fused"] = None
            built_with = _settings(group)
            self._catch_up(group)
            self._unfrozen.append(len(optimizer.param_groups))
            self._add(group, built_with)
            logger.info("The optimizer has a new group of %d parameters.", len(group["params"]))

    def _catch_up(self, group: Group) -> None:
        """Give `group` the rate that it would have if it had been there from the start."""
        for other in self._optimizer.param_groups[: self._built_count]:
            first = default_groups(self._optimizer, other["params"][:1], self._as_in_0_1)
            if first and first[0]["lr"]:
                ratio = group["lr"] / first[0]["lr"]
                group.update({k: other[k] * ratio for k in ("lr", "initial_lr") if k in other})
                return

    def _add(self, group: Group, built_with: Group) -> None:
        optimizer = self._optimizer
        count = len(optimizer.param_groups)
        self._is_adding = True
        try:
            type(optimizer).add_param_group(optimizer, group)
        finally:
            self._is_adding = False
        self._built_with = [*_padded(self._built_with, count), built_with]

    # Saving and loading

    def state_dict(self, named: Mapping[str, nn.Parameter]) -> dict[str, Any]:
        """Return the record, with the parameters under their names in `named`."""
        names = {p: name for name, p in reversed(self._with_others(named).items())}
        groups = self._optimizer.param_groups
        return {
            "built_with": _padded(self._built_with, len(groups)),
            "groups": {
                "parameters": [[names[p] for p in group["params"]] for group in groups],
                "built": self._built_count,
                "unfrozen": list(self._unfrozen),
                "as_in_0_1": self._as_in_0_1,
            },
        }

    def restore_groups(
        self, state: dict[str, Any], named: Mapping[str, nn.Parameter], drops_later: bool = False
    ) -> None:
        """Give the optimizer the groups of the checkpoint, before its state is loaded.

        Args:
            drops_later: this run has gone on since, so further groups are not a change of its code.
        """
        self.start()
        if record := state.get("groups"):
            members = self._members_by_name(record, self._with_others(named), drops_later)
            self._built_count, self._unfrozen = record["built"], list(record["unfrozen"])
            self._as_in_0_1 = record["as_in_0_1"]
        else:
            members = self._members_in_0_1()
        self._is_adding = True
        try:
            regroup(self._optimizer, [self._blank_group(own) for own in members])
        finally:
            self._is_adding = False
        self._restored = {p for own in members[self._built_count :] for p in own}

    def _blank_group(self, parameters: list[torch.Tensor]) -> Group:
        """Return a group that torch accepts. The loaded state then replaces its settings."""
        first = self._built[0]
        names = {"param_names": [""] * len(parameters)} if self._has_names else {}
        return _settings(first) | names | {"params": parameters}

    def _members_by_name(
        self, record: dict[str, Any], named: Mapping[str, torch.Tensor], drops_later: bool
    ) -> list[list[torch.Tensor]]:
        saved = [name for group in record["parameters"] for name in group]
        built = {name for group in record["parameters"][: record["built"]] for name in group}
        members = [list(group["params"]) for group in self._optimizer.param_groups]
        if list(map(len, members)) == list(map(len, record["parameters"])) and set(saved) - {
            *named
        }:
            return members  # a wrapper inside the model has changed the names
        held = set(parameters_of(self._optimizer))
        lacking = [n for n in saved if n not in named or (n in built and named[n] not in held)]
        if lacking:
            raise other_groups(f"it lacks {first_few(lacking)}")
        if (extra := held - {named[name] for name in saved}) and not drops_later:
            raise other_groups(f"it also has {first_few(n for n in named if named[n] in extra)}")
        return [[named[name] for name in group] for group in record["parameters"]]

    def _members_in_0_1(self) -> list[list[torch.Tensor]]:
        """Version 0.1 saved no names, so its groups are found by the rules that it had."""
        optimizer = self._optimizer
        members = [list(group["params"]) for group in optimizer.param_groups]
        if (rules := rules_of(optimizer)) is None:
            return members
        trained = set(parameters_of(optimizer)) - rules.frozen
        now, then = (
            [group["params"] for group in default_groups(optimizer, trained, as_in_0_1)]
            for as_in_0_1 in (False, True)
        )
        self._as_in_0_1 = _ids(then) != _ids(now) and _ids(now) == _ids(members[: len(now)])
        if not self._as_in_0_1:
            return members
        self._built_count += len(then) - len(now)
        return then + members[len(now) :]

    def _with_others(self, named: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Number the parameters that are outside the model, such as those of a loss."""
        known = set(named.values())
        others = [p for p in parameters_of(self._optimizer) if p not in known]
        return {**named, **{f"(tensor {n} outside the model)": p for n, p in enumerate(others)}}

    def has_loaded(self, saved: Any) -> bool:
        """Return whether other code has already loaded this state dict into the optimizer."""
        if local_optimizer(self._optimizer).param_groups is self._own_groups:
            return False
        now, then = self._optimizer.param_groups, saved_groups(saved)
        return [group.get("lr") for group in now] == [group.get("lr") for group in then]

    def ignore_edits(self, state: dict[str, Any]) -> None:
        """Keep the loaded settings, as if this launch had been built like the one that saved."""
        self._built_with = _padded(state["built_with"], len(self._optimizer.param_groups))
        self._own_groups = local_optimizer(self._optimizer).param_groups

    def apply_edits(self, state: dict[str, Any], named: Mapping[str, nn.Parameter]) -> None:
        """Replace the loaded settings that this launch was built with other values of."""
        groups = self._optimizer.param_groups
        self._built_with, self._own_groups = [], local_optimizer(self._optimizer).param_groups
        pairs = zip(groups, _padded(state["built_with"], len(groups)), strict=True)
        for index, (group, then) in enumerate(pairs):
            candidates = self._settings_now(index, then)
            now = dict(candidates[0])
            if split := [k for k in now if any(each.get(k) != now[k] for each in candidates)]:
                now = {k: v for k, v in now.items() if k not in split}
                now |= {key: then[key] for key in split if key in then}
                _warn_of_split(split, group, named)
            for left in self._left_by_training[index : index + 1]:
                same = {k for k in now if k in then and now[k] == left.get(k)}
                same |= {"initial_lr"} & then.keys() - now.keys() if "lr" in same else set()
                now |= {key: then[key] for key in same}
            _edit(group, then, now)
            self._built_with.append(now)

    def _settings_now(self, index: int, then: Group) -> list[Group]:
        """Return what this launch gives the parameters of a group. They may differ in it."""
        optimizer = self._optimizer
        parameters = set(optimizer.param_groups[index]["params"])
        if index in self._unfrozen:
            found = default_groups(optimizer, parameters, self._as_in_0_1)
            if not is_fused_by_default(parameters):
                found = [group | {"fused": then.get("fused")} for group in found]
        elif index >= self._built_count:
            found = complete_groups(optimizer, {"params": list(parameters)})[:1]
            found = [{key: value for key, value in found[0].items() if key in then}]
        elif self._as_in_0_1 and (found := default_groups(optimizer, parameters, True)):
            found = [self._as_built_in_0_1(group) for group in found]
        else:
            found = [group for group in self._built if not parameters.isdisjoint(group["params"])]
        return [_settings(group) for group in found] or [then]

    def _as_built_in_0_1(self, group: Group) -> Group:
        """Add to a group of the old rules what a script or a scheduler did to this launch's."""
        first = group["params"][0]
        built = next(each for each in self._built if first in set(each["params"]))
        (by_new_rules,) = default_groups(self._optimizer, [first])
        same = [key for key, value in _settings(group).items() if by_new_rules.get(key) == value]
        return (
            group | {key: built[key] for key in same if key in built} | _scheduler_settings(built)
        )


def mark_as_trained(optimizer: Optimizer) -> None:
    """Record that training gave the groups their settings, so a resume takes none for an edit."""
    settings = list(map(_settings, optimizer.param_groups))
    vars(local_optimizer(optimizer))["_left_by_training"] = settings


def _edit(group: Group, then: Group, now: Group) -> None:
    edited = {k: v for k, v in now.items() if k in _IMPLEMENTATION or v != then.get(k)}
    if "max_momentum" in then and "initial_lr" in now and "max_momentum" not in now:
        edited |= {k: now[k] for k in ("momentum", "betas") if k in now}  # it is no longer cycled
    # A scheduler that was built before the trainer has already scaled `lr`.
    old, new = (each.get("initial_lr", each.get("lr")) for each in (then, now))
    edited.pop("lr", None)
    if new is not None and new != old:
        # The rates keep what the schedule has done so far.
        for key in {"lr", "initial_lr"} & group.keys() - edited.keys():
            edited[key] = new * (group[key] / old) if old else new
    group.update(edited)


def _warn_of_split(keys: Sequence[str], group: Group, named: Mapping[str, torch.Tensor]) -> None:
    if shown := [key for key in keys if key not in ("name", *_SET_BY_SCHEDULERS)]:
        members = set(group["params"])
        logger.warning(
            "A resumed run keeps its checkpoint's parameter groups. %s are one group there, so "
            "they keep its %s, which this launch would set apart. To regroup them, start a new run "
            "with MODEL.WEIGHTS.",
            first_few(name for name, parameter in named.items() if parameter in members),
            " and ".join(shown),
        )


def other_groups(difference: object) -> InputError:
    """Return the error for an optimizer that cannot take the checkpoint's groups."""
    return InputError(
        f"The optimizer's parameter groups are not the checkpoint's ({difference}), as happens "
        f"when other layers are frozen. {ADVICE}"
    )


def _settings(group: Group) -> Group:
    """A scheduler changes a rate that is a tensor in place, so it is copied."""
    return {
        key: value.clone() if isinstance(value, torch.Tensor) else value
        for key, value in group.items()
        if not key.startswith("param")
    }


def _scheduler_settings(group: Group) -> Group:
    return {key: value for key, value in _settings(group).items() if key in _SET_BY_SCHEDULERS}


def _padded(records: Sequence[Group], count: int) -> list[Group]:
    """A script may change `param_groups` itself, which leaves no record."""
    return [dict(records[index]) if index < len(records) else {} for index in range(count)]


def _tensor_of(entry: Any) -> Any:
    return entry[1] if isinstance(entry, tuple) else entry  # torch also takes named parameters


def _ids(members: Sequence[Sequence[torch.Tensor]]) -> list[list[int]]:
    return [list(map(id, own)) for own in members]
