"""How often a hook acts."""

import re
from dataclasses import dataclass
from typing import Any

from engine.utils import InputError


@dataclass(frozen=True)
class Period:
    """Every `count` iterations or epochs, or never if `count` is 0."""

    count: int
    in_epochs: bool = False

    @classmethod
    def of(cls, value: "int | str | Period") -> "Period":
        """Parse a value such as `100`, `"epoch"` or `"2 epochs"`."""
        if isinstance(value, Period):
            return value
        if isinstance(value, str):
            if epochs := re.fullmatch(r"(\d*)\s*epochs?", value.strip()):
                return cls(int(epochs[1] or 1), in_epochs=True)
        elif value is not None and value >= 0 and value == int(value):
            return cls(int(value))
        raise InputError(f"A period is a number of iterations, or like '2 epochs'; not {value!r}.")

    def is_due(self, trainer: Any) -> bool:
        """In `after_step`, return whether a period ends with the current step."""
        if not self.count:
            return False
        if self.in_epochs and not trainer.ranks_share_epochs:
            raise InputError(
                "A period in epochs needs loaders of one known length on all ranks, or they would "
                "reach it at different steps. Give the period in iterations."
            )
        if self.in_epochs:
            return trainer.finished_epochs // self.count > trainer.epoch // self.count
        return (trainer.iter + 1) % self.count == 0
