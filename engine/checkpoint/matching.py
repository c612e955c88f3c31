"""Decides which weights of a file belong to which keys of a model."""

import re
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tabulate import tabulate

from ..utils import InputError
from ..utils.errors import first_few

Shape = tuple[int, ...]
Name = tuple[str, ...]

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
# Older files and frozen BatchNorm layers lack this counter, and evaluation never reads it.
_COUNTER = "num_batches_tracked"
_MAX_ROWS = 12


class WrongShape(NamedTuple):
    """A key whose value in the file has another shape. `in_file` is None for a non-tensor."""

    key: str
    in_file: Shape | None
    in_model: Shape | None


@dataclass(frozen=True)
class Match:
    """The outcome of `match_weights`.

    Attributes:
        state: the weights that fit, under the model's keys, for `load_state_dict(strict=False)`.
        missing: the model's keys that the file lacks.
        unexpected: the file's keys that the model lacks.
        wrong_shape: the keys that both have, in different shapes. They are in no other list.
        unfit: the file's values for those keys.
    """

    state: dict[str, Any]
    missing: list[str]
    unexpected: list[str]
    wrong_shape: list[WrongShape]
    unfit: dict[str, Any] = field(default_factory=dict)

    def table(self) -> str:
        """Return a short table of the keys that did not load. It is empty if all did."""
        shapes = {
            key: f"file {'has no tensor' if found is None else found}, model {wanted}"
            for key, found, wanted in self.wrong_shape
        }
        rows = [
            *_rows("wrong shape", shapes),
            *_rows("not in the file", dict.fromkeys(self.missing, "")),
            *_rows("not in the model", dict.fromkeys(self.unexpected, "")),
        ]
        headers = ["problem", "keys", "count", "shapes" if shapes else ""]
        return tabulate(rows, headers, disable_numparse=True) if rows else ""


def match_weights(
    model_shapes: Mapping[str, Shape | None],
    weights: Mapping[str, Any],
    *,
    by_suffix: bool = False,
    source: str,
) -> Match:
    """Pair a file's `weights` with a model's keys, ignoring wrapper prefixes on either side.

    Args:
        model_shapes: the shape of each key of the model. None accepts any value.
        weights: the "model" entry of `read_weights`.
        by_suffix: give each key of the model the longest key of the file that it ends with.
        source: the file's name in messages.

    Raises:
        InputError: nothing fits, or with `by_suffix` one weight fits several keys.
    """
    pairs = _best_pairs(model_shapes, weights, by_suffix)
    fitting = {key: old for key, old in pairs.items() if _fits(weights[old], model_shapes[key])}
    _refuse_ambiguity(fitting, source)
    used = set(fitting.values())
    mismatched = {key: old for key, old in pairs.items() if old not in used}
    used.update(mismatched.values())
    match = Match(
        state=_state(fitting, weights),
        missing=_without_counters(
            k for k in model_shapes if k not in fitting and k not in mismatched
        ),
        unexpected=_without_counters(key for key in weights if key not in used),
        wrong_shape=[
            WrongShape(key, _shape(weights[old]), tuple(model_shapes[key] or ()))
            for key, old in mismatched.items()
        ],
        unfit={key: weights[old] for key, old in mismatched.items()},
    )
    if model_shapes and not _without_counters(fitting):
        raise InputError(_explain_no_match(match, model_shapes, weights, source))
    return match


def _plain(key: str) -> Name:
    """Return the parts of `key`, without those that wrappers add."""
    *modules, leaf = key.split(".")
    return (*(part for part in modules if part not in _WRAPPERS), leaf)


def _by_plain_name(keys: Iterable[str], inside: Name = ()) -> dict[Name, list[str]]:
    """Group the keys under the prefix `inside` by their plain names, without the prefix."""
    groups = defaultdict(list)
    for key in keys:
        name = _plain(key)
        if name[: len(inside)] == inside:
            groups[name[len(inside) :]].append(key)
    return groups


def _best_pairs(
    model_keys: Iterable[str], file_keys: Iterable[str], by_suffix: bool
) -> dict[str, str]:
    """Map the model's keys to the file's, also trying Lightning's `model.` on either side."""
    attempts = (
        _pairs(_by_plain_name(model_keys, in_model), _by_plain_name(file_keys, in_file), by_suffix)
        for in_model, in_file in (((), ()), ((), ("model",)), (("model",), ()))
    )
    return max(attempts, key=lambda pairs: len(set(pairs.values())))


def _pairs(
    model_keys: dict[Name, list[str]], file_keys: dict[Name, list[str]], by_suffix: bool
) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for name, keys in model_keys.items():
        suffixes = (name[start:] for start in range(len(name) if by_suffix else 1))
        found = next((file_keys[suffix] for suffix in suffixes if suffix in file_keys), [])
        # Several keys share a plain name where a child is really called "module". Wrapping adds
        # the same parts to each of them, so their order by depth tells them apart.
        if len(found) == len(keys):
            pairs.update(zip(sorted(keys, key=_depth), sorted(found, key=_depth), strict=True))
        else:
            pairs.update((key, key) for key in keys if key in found)
    return pairs


def _depth(key: str) -> tuple[int, list[str]]:
    parts = [part for part in key.split(".") if part == "module" or part not in _WRAPPERS]
    return len(parts), parts


def _shape(value: Any) -> Shape | None:
    return tuple(value.shape) if hasattr(value, "shape") else None


def _fits(value: Any, shape: Shape | None) -> bool:
    # Early versions of torch saved scalars as vectors of one, which load_state_dict accepts.
    return shape is None or _shape(value) == tuple(shape) or (not shape and _shape(value) == (1,))


def _without_counters(keys: Iterable[str]) -> list[str]:
    return [key for key in keys if key.rpartition(".")[2] != _COUNTER]


def _refuse_ambiguity(pairs: dict[str, str], source: str) -> None:
    first_match: dict[str, str] = {}
    for key in _without_counters(pairs):
        if (first := first_match.setdefault(pairs[key], key)) != key:
            raise InputError(
                f"Matching {source} by suffix is ambiguous: its {pairs[key]} fits both {first} and "
                f"{key}. Give the file's keys longer names, or load it into that part of the model."
            )


def _state(pairs: dict[str, str], weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return the paired weights and their modules' saved versions, under the model's names."""
    state: Any = OrderedDict((key, weights[old]) for key, old in pairs.items())
    saved = getattr(weights, "_metadata", {})
    versions = {_plain(f"{name}.".lstrip("."))[:-1]: value for name, value in saved.items()}
    state._metadata = OrderedDict()
    for key, old in pairs.items():
        parts, old_name = key.split("."), _plain(old)
        for depth in range(len(parts)):
            below = len(_plain(".".join(parts[depth:])))
            if below <= len(old_name) and old_name[:-below] in versions:
                state._metadata[".".join(parts[:depth])] = versions[old_name[:-below]]
    return state


def _explain_no_match(
    match: Match, model_keys: Mapping[str, Any], file_keys: Mapping[str, Any], source: str
) -> str:
    advice = "Check that the file was saved from this architecture."
    if match.wrong_shape:
        advice = f"Some names match, but none of their shapes. {advice}\n{match.table()}"
    elif _best_pairs(model_keys, file_keys, by_suffix=True):
        advice = (
            "If the file holds a part of the model, put ?matching_heuristics=True after its path."
        )
    return (
        f"None of the weights in {source} fits the model.\n"
        f"  The file has:  {first_few(file_keys)}\n"
        f"  The model has: {first_few(model_keys)}\n{advice}"
    )


def _rows(problem: str, notes: dict[str, str]) -> list[tuple[str, str, int, str]]:
    """Return a row for each key or, if there are many, for each pattern of keys."""
    longest = max((key.count(".") + 1 for key in notes), default=0)
    groups = {key: [key] for key in notes}
    for depth in range(longest, 0, -1):
        if len(groups) <= _MAX_ROWS:
            break
        groups = defaultdict(list)
        for key in notes:
            parts = [re.sub(r"^\d+$", "*", part) for part in key.split(".")]
            groups[".".join(parts[:depth] + ["*"] * (len(parts) > depth))].append(key)
    rows = [
        (problem, pattern, len(keys), notes[keys[0]] and f"first: {notes[keys[0]]}")
        if len(keys) > 1
        else (problem, keys[0], 1, notes[keys[0]])
        for pattern, keys in groups.items()
    ]
    rest = sum(count for _, _, count, _ in rows[_MAX_ROWS:])
    return rows[:_MAX_ROWS] + ([(problem, "(others)", rest, "")] if rest else [])
