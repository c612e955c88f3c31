"""Optional dependencies, imported on use."""

import importlib
from typing import Any

from .errors import InputError


def import_extra(module: str, extra: str) -> Any:
    """Import `module`, or say which of Hookline's extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        raise InputError(
            f"This needs {missing}, which is not installed. Run `pip install '.[{extra}]'` in "
            f"Hookline's checkout, or `pip install 'hookline[{extra}]'` where it is installed."
        ) from error
