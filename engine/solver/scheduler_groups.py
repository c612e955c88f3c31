"""Makes a scheduler follow its optimizer's parameter groups, which torch's take to be fixed."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import lr_scheduler

from .grouping import Group
from .optimizers import was_regrouped

logger = logging.getLogger(__name__)

# These multiply a group's present rate, so torch lets them go on with an added group.
RELATIVE = (
    lr_scheduler.ConstantLR,
    lr_scheduler.ExponentialLR,
    lr_scheduler.LinearLR,
    lr_scheduler.MultiStepLR,
    lr_scheduler.PolynomialLR,
    lr_scheduler.StepLR,
    lr_scheduler.ReduceLROnPlateau,
)
# These have rates of their own, and ignore the optimizer's.
CYCLES = (lr_scheduler.CyclicLR, lr_scheduler.OneCycleLR)
_RATE_LISTS = ("base_lrs", "max_lrs", "_last_lr", "_first_lrs")
_OTHER_LISTS = ("lr_lambdas", "min_lrs", "base_momentums", "max_momentums")
_RATIO = "lr_ratio"  # under a cycle, an added group's rates over those of the reference group


def follow_optimizer(scheduler: Any, state: Mapping[str, Any], groups: list[Group]) -> None:
    """Start from the saved base rates, if the optimizer has been loaded with those."""
    while "_schedulers" in state:
        state = state["_schedulers"][0]
    rates = [group.get("initial_lr") for group in groups]
    if rates != state.get("first_lrs", state.get("base_lrs")):
        return
    for each in leaves(scheduler):
        if not isinstance(each, CYCLES) and getattr(each, "base_lrs", rates) != rates:
            logger.warning(
                "The optimizer keeps the rates that it was saved with, not this launch's."
            )
            vars(each).update(
                {k: list(rates) for k in ("base_lrs", "_first_lrs") if k in vars(each)}
            )


def children(scheduler: Any) -> list[Any]:
    """Return the schedulers directly inside a `SequentialLR` or a `ChainedScheduler`."""
    return list(getattr(scheduler, "_schedulers", ()))


def leaves(scheduler: Any) -> Iterator[Any]:
    """Yield the schedulers that compute rates: `scheduler` itself, or those nested in it."""
    for child in children(scheduler):
        yield from leaves(child)
    if not children(scheduler):
        yield scheduler


def schedule_new_groups(scheduler: Any, groups: list[Group], known: int) -> None:
    """Bring the groups after the first `known` to the point that the schedule has reached."""
    reference = groups[_reference_index(groups[:known])]
    is_relative = all(isinstance(each, RELATIVE) for each in leaves(scheduler))
    is_cycle = any(isinstance(each, CYCLES) for each in leaves(scheduler))
    for group in groups[known:] if "initial_lr" in reference else ():
        if is_cycle:
            default = scheduler.optimizer.defaults.get("lr")
            own, whole = group["lr"], default
            if "initial_lr" in group:
                own, whole = group["initial_lr"], reference["initial_lr"]
            group[_RATIO] = own / whole if whole else 1.0
            group["lr"] = reference["lr"] * group[_RATIO]
            _copy_cycle(reference, group)
        else:
            start = group.setdefault("initial_lr", group["lr"] * 1)  # a tensor is copied
            if not is_relative:
                group["lr"] = _scaled(reference["lr"], reference["initial_lr"], start)
            if "swa_lr" in reference:
                group["swa_lr"] = _scaled(reference["swa_lr"], reference["initial_lr"], start)
    resize_lists(scheduler, groups)


def update_cycles(groups: list[Group]) -> None:
    """Pass an edit of a cycle's rates on to the groups that were added under it."""
    for group in groups:
        if _RATIO in group:
            _copy_cycle(groups[_reference_index(groups)], group)


def _copy_cycle(reference: Group, group: Group) -> None:
    for key in reference.keys() & {"initial_lr", "max_lr", "min_lr"}:
        group[key] = reference[key] * group[_RATIO]
    if "max_momentum" in reference:
        group.update({key: reference[key] for key in ("base_momentum", "max_momentum")})
        if "betas" in group:
            group["betas"] = (reference["betas"][0], *group["betas"][1:])
        else:
            group["momentum"] = reference["momentum"]


def resize_lists(scheduler: Any, groups: list[Group]) -> None:
    """Give each of the scheduler's lists an entry for each of `groups`."""
    for child in children(scheduler):
        resize_lists(child, groups)
    attributes = vars(scheduler)
    starts = [group.get("initial_lr", 0) for group in groups]
    known = starts
    if was_regrouped(attributes.get("optimizer")):  # the lists are those of the groups as built
        known = list(attributes.get("_first_lrs") or attributes.get("base_lrs") or starts)
    for name in (*_RATE_LISTS, *_OTHER_LISTS):
        if not isinstance(old := attributes.get(name), list) or not old:
            continue
        built = known[: len(old)]
        entries = []
        for index, start in enumerate(starts):
            is_same = index < len(built) and built[index] == start
            source = index if is_same else next((i for i, r in enumerate(built) if r), 0)
            is_rate = name in _RATE_LISTS and not is_same
            entries.append(_scaled(old[source], built[source], start) if is_rate else old[source])
        attributes[name] = entries


def _reference_index(groups: list[Group]) -> int:
    """Return the group whose schedule an added one follows: the first with a rate."""
    return next((index for index, group in enumerate(groups) if group.get("initial_lr")), 0)


def _scaled(rate: Any, start: Any, new_start: Any) -> Any:
    """Return what `rate` is for a group that starts at `new_start` instead of `start`."""
    if new_start == start:
        return rate * 1
    return new_start * (rate / start) if start else new_start
