"""Errors that are shown as a message without a traceback, and helpers that raise them."""

import difflib
import importlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2


class InputError(ValueError):
    """The user's input is invalid. The message names the input, the cause and the fix.

    Under `launch` it is shown once, without a traceback, and the job exits with code 2.
    """


class UnknownNameError(InputError, KeyError):
    """A name is not registered. It is a `KeyError`, which code written for Detectron2 expects."""

    __str__ = ValueError.__str__


class RunError(RuntimeError):
    """The run cannot continue. It is shown without a traceback, and the job exits with code 1."""


class NonFiniteError(RunError, FloatingPointError):
    """A loss or a weight is NaN or infinite."""


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Return `" Did you mean X?"` for the choice closest to `name`, or `""` if none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


@contextmanager
def exit_on_bad_input() -> Iterator[None]:
    """Print the message of an `InputError` and exit with code 2. Also works as a decorator."""
    try:
        yield
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(EXIT_BAD_INPUT) from None


def import_extra(module: str, extra: str) -> Any:
    """Return the optional `module`, or raise an `InputError` that says to install `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        missing = (error.name or module).partition(".")[0]
        raise InputError(
            f"This needs {missing}, which is not installed. Run `pip install '.[{extra}]'` in "
            f"Hookline's checkout, or `pip install 'hookline[{extra}]'` where it is installed."
        ) from error
