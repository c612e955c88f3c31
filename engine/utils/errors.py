"""Errors that are shown as a message without a traceback, and helpers that raise them."""

import difflib
import importlib
import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from .urls import redact_urls

logger = logging.getLogger(__name__)

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2

_warned: set[str] = set()


def _redacted_message(error: BaseException) -> str:
    return redact_urls(BaseException.__str__(error))


class InputError(ValueError):
    """The user's input is invalid. The message names the input, the cause and the fix.

    Under `launch` it is shown once, without a traceback, and the job exits with code 2.
    """

    __str__ = _redacted_message


class UnknownNameError(InputError, KeyError):
    """A name is not registered. It is a `KeyError`, which code written for Detectron2 expects."""


class RunError(RuntimeError):
    """The run cannot continue. It is shown without a traceback, and the job exits with code 1."""

    __str__ = _redacted_message


class RestartNeeded(RunError):
    """The run can only continue in new processes. One rank may raise this alone.

    Hookline's launcher restarts the job without counting it against `--max-restarts`, unless the
    same `change` has been tried at this iteration. Without a launcher it is an ordinary `RunError`.

    Args:
        change: what the restart does differently, such as the number of parts of a step.
    """

    def __init__(self, message: str, change: int | str = "") -> None:
        super().__init__(message)
        self.change = change


class OutageError(RunError, OSError):
    """Remote storage did not answer, even after retries. Whether the file exists is unknown."""


class NonFiniteError(RunError, FloatingPointError):
    """A loss, a gradient or a weight is NaN or infinite.

    Attributes:
        iteration: the step that had it, if that is known.
        details: what its incident records, such as the rank.
    """

    def __init__(self, message: str, iteration: int | None = None, **details: Any) -> None:
        super().__init__(message)
        self.iteration, self.details = iteration, details


def first_few(names: Iterable[str], count: int = 4) -> str:
    """Return the first `count` names, and how many more there are."""
    listed = list(names)
    more = f" and {len(listed) - count} more" if len(listed) > count else ""
    return (", ".join(listed[:count]) or "nothing") + more


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Return `" Did you mean X?"` for the choice closest to `name`, or `""` if none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


@contextmanager
def exit_on_bad_input() -> Iterator[None]:
    """Print the message of an `InputError` and exit with code 2. Also works as a decorator.

    If the input is on remote storage that does not answer, the exit code is 1.
    """
    try:
        yield
    except (InputError, OutageError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED) from None


@contextmanager
def tolerate_errors(
    problem: str, kinds: type[Exception] | tuple[type[Exception], ...] = OSError
) -> Iterator[None]:
    """Suppress an error in the block. The first one with this `problem` is logged as a warning."""
    try:
        yield
    except kinds as error:
        warn_once(problem, error)


def warn_once(problem: str, error: Exception) -> None:
    """Log a tolerated `error`, unless one with this `problem` has been logged."""
    if problem not in _warned:
        _warned.add(problem)  # first, because the warning may fail in the same way
        cause = str(getattr(error, "strerror", None) or error).rstrip(".")
        logger.warning("%s: %s. The job goes on, and will not warn again.", problem, cause)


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
