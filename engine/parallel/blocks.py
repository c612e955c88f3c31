"""The parts of a model that FSDP and activation checkpointing treat as units."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from engine.utils import InputError, did_you_mean

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NOT_CALLABLE = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def find_blocks(model: nn.Module, patterns: Sequence[str] = ()) -> list[nn.Module]:
    """Return the modules whose class name or dotted name matches one of `patterns`.

    With no patterns, return the repeated layers: the members of the outermost containers that hold
    several layers with parameters.
    """
    found = [module for pattern in patterns for module in _matches(model, pattern)]
    return list(dict.fromkeys(found if patterns else _repeated_layers(model)))


def name_matches(name: str, pattern: str) -> bool:
    """Return whether a dotted `name` fits `pattern`, in which `*` does not stand for a dot."""
    return name.count(".") == pattern.count(".") and fnmatchcase(name, pattern)


def _matches(model: nn.Module, pattern: str) -> list[nn.Module]:
    modules = {n: m for n, m in model.named_modules() if n and not isinstance(m, _NOT_CALLABLE)}
    matches = [
        module
        for name, module in modules.items()
        if fnmatchcase(type(module).__name__, pattern) or name_matches(name, pattern)
    ]
    if not matches:
        classes = sorted({type(module).__name__ for module in modules.values()})
        raise InputError(
            f"MODEL.BLOCKS has {pattern!r}, which fits no layer of the model."
            f"{did_you_mean(pattern, [*classes, *modules])} Its classes are {', '.join(classes)}."
        )
    return matches


def _repeated_layers(module: nn.Module) -> Iterator[nn.Module]:
    members = [child for child in module.children() if any(True for _ in child.parameters())]
    repeated = isinstance(module, _CONTAINERS) and len(members) > 1
    for member in members:
        if repeated and not isinstance(member, _NOT_CALLABLE):
            yield member
        else:
            yield from _repeated_layers(member)
