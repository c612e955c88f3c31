"""`trainer._trainer`: the second trainer that makes the steps of Detectron2's `DefaultTrainer`.

Subclasses read it, or assign one that they have built. Here the two objects share one `__dict__`,
so there is still one iteration, one list of hooks and one saved state. Only their methods differ.
"""

from collections.abc import Container
from typing import Any, TypeVar

Trainer = TypeVar("Trainer")


def view_as(kind: type[Trainer], outer: object) -> Trainer:
    """Return a `kind` of trainer that has the attributes of `outer`."""
    inner = object.__new__(kind)
    inner.__dict__ = vars(outer)
    return inner


def share_attributes(outer: object, inner: Any, of_the_loop: Container[str]) -> None:
    """Give `outer` the attributes of `inner`, except those `of_the_loop`, and then share them."""
    vars(outer).update({k: v for k, v in vars(inner).items() if k not in of_the_loop})
    inner.__dict__ = vars(outer)
