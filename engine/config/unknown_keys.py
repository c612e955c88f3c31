"""Error messages for unknown config keys, and typo detection."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..utils.errors import UnknownNameError
from .keys import KEYS, names_under

_ADD_IT = "To add a key of your own, put it under MODEL.ARGS or call engine.config.define_key."
_NO_MODELS = (
    "Hookline does not build Detectron2's own models. Start from a config in configs/detection, "
    "or put your model's settings under MODEL.ARGS."
)
_MODEL_KEYS = (
    "ANCHOR_GENERATOR BACKBONE FPN KEYPOINT_ON LOAD_PROPOSALS MASK_ON PANOPTIC_FPN PIXEL_MEAN "
    "PIXEL_STD PROPOSAL_GENERATOR RESNETS RETINANET ROI_BOX_CASCADE_HEAD ROI_BOX_HEAD ROI_HEADS "
    "ROI_KEYPOINT_HEAD ROI_MASK_HEAD RPN SEM_SEG_HEAD"
)
_DETECTRON2_ONLY = {
    "MODEL.ROI_HEADS.NUM_CLASSES": "Remove it; the classes come from the data, or MODEL.CLASSES.",
    "VIS_PERIOD": "Remove it; a hook can log images with storage.put_image.",
    "GLOBAL": "Remove it; settings of your own go under MODEL.ARGS.",
    "TEST.AUG": "Remove it; there is no test-time augmentation.",
    "TEST.KEYPOINT_OKS_SIGMAS": "Remove it; there is no keypoint evaluation.",
    "DATALOADER.RANDOM_SUBSET_RATIO": "Remove it, and register the subset as a data set.",
    **{
        f"DATASETS.{name}_{split}": "Remove it; precomputed proposals are not supported."
        for name in ("PROPOSAL_FILES", "PRECOMPUTED_PROPOSAL_TOPK")
        for split in ("TRAIN", "TEST")
    },
    **{f"MODEL.{name}": _NO_MODELS for name in _MODEL_KEYS.split()},
}


class UnknownKeyError(UnknownNameError, AttributeError):
    """A key does not exist. It is an `AttributeError` so that `hasattr` works on a config."""


def explain_unknown(name: str, node: Mapping[Any, Any], prefix: str | None) -> str:
    """Return the message for a dotted `name` that `node` lacks. `prefix` is the node's path."""
    if name in _DETECTRON2_ONLY:
        return f"{name} is a Detectron2 key that Hookline does not use. {_DETECTRON2_ONLY[name]}"
    known = [*_all_names(node, prefix or ""), *(() if prefix is None else KEYS)]
    nearest = _nearest(name, known)
    return f"unknown key {name:.200}. " + (
        f"Did you mean {' or '.join(nearest)}?" if nearest else _ADD_IT
    )


def explain_section(name: str, value: Any) -> str:
    """Return the message for a section that was given a single value."""
    example = next(iter(names_under(f"{name}.")), "KEY")
    return (
        f"{name} is a section, so it cannot be set to {value!r:.200}. Set the keys in it, such as "
        f"{name}.{example}; in a file, indent them and put a space after each colon."
    )


def find_intended_key(prefix: str | None, name: str, present: Collection[object]) -> str | None:
    """Return the existing key of which the new `name` is almost certainly a typo, or None.

    Projects add keys such as WEIGHT_DECAY_EMBED, or LOSS1 and LOSS2, so this is far stricter
    than the suggestions for a key that is known to be wrong.
    """
    if prefix is not None:
        if prefix == "" and f"SOLVER.{name}" in KEYS:
            return f"SOLVER.{name}"
        for defined in names_under(prefix):
            allowed = 2 if len(defined) >= 12 and not name.startswith(f"{defined}_") else 1
            if _edit_distance(name.upper(), defined.upper()) <= allowed:
                return prefix + defined
    for other in map(str, present):
        swapped = sorted(name) == sorted(other) and _edit_distance(name, other) == 1
        if swapped and len(name) > 4 and not any(map(str.isdigit, name)):
            return (prefix or "") + other
    return None


def _all_names(node: Mapping[Any, Any], prefix: str) -> Iterator[str]:
    for name, value in node.items():
        yield f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _all_names(value, f"{prefix}{name}.")


def _nearest(name: str, known: list[str]) -> list[str]:
    """Suggest the same key at another level, else a similar one at this level, else at any."""
    section, _, leaf = name.upper().rpartition(".")
    parts = {key: key.upper().rpartition(".") for key in known}
    if moved := [key for key, (_, _, other) in parts.items() if other == leaf]:
        return moved[:3]
    siblings = {other: key for key, (parent, _, other) in parts.items() if parent == section}
    anywhere = {other: key for key, (_, _, other) in parts.items()}
    for candidates, cutoff in ((siblings, 0.8), (anywhere, 0.8), (siblings, 0.6)):
        if close := difflib.get_close_matches(leaf, candidates, n=1, cutoff=cutoff):
            return [candidates[close[0]]]
    return [key for other, key in siblings.items() if leaf in other.split("_")][:3]


def _edit_distance(a: str, b: str, limit: int = 3) -> int:
    """Count insertions, deletions, replacements and swaps that turn `a` into `b`, up to `limit`."""
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    if not a or not b or limit == 0:
        return min(len(a) + len(b), limit)
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[1::-1]:
        rests.append((a[2:], b[2:]))
    return 1 + min(_edit_distance(*rest, limit - 1) for rest in rests)
