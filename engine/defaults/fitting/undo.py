"""Reverting what distributing a model and its optimizer has done to those objects."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from torch.distributed._composable_state import _module_state_mapping

_ABSENT = object()


@contextmanager
def undone_by(undo: ExitStack, objects: Iterable[object]) -> Iterator[None]:
    """Have `undo` revert the block's changes to `objects`. Later changes, as by hooks, are kept.

    It covers their classes, their attributes, and the entries of attributes that are dicts. Those
    hold a module's parameters, children and hooks.
    """
    classes = [(each, type(each)) for each in objects]
    tables = [
        (table, dict(table))
        for each, _ in classes
        for table in (vars(each), *vars(each).values())
        if isinstance(table, dict)
    ]
    try:
        yield
    finally:
        for each, kind in classes:
            if type(each) is not kind:
                undo.callback(_restore_class, each, kind)
        for table, before in tables:
            for key in before.keys() | table.keys():
                if key not in before:
                    undo.callback(table.pop, key, None)
                elif table.get(key, _ABSENT) is not before[key]:
                    undo.callback(table.__setitem__, key, before[key])


def _restore_class(changed: object, kind: type) -> None:
    changed.__class__ = kind
    # FSDP has no public way to release a module.
    if isinstance(changed, nn.Module) and changed in _module_state_mapping:
        del _module_state_mapping[changed]
