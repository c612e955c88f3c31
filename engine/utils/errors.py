"""The errors that end a job with a message instead of a traceback."""

import difflib
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2


class InputError(ValueError):
    """Something that the user supplied is wrong. The message names it, the cause and the cure.

    Under `launch` it is shown once, without a traceback, and the job exits with code 2.
    """


class RunError(RuntimeError):
    """The run cannot go on, and the message says all there is to know. The exit code is 1."""


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the choice nearest to `name`; or nothing."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]}?" if nearest else ""


@contextmanager
def exit_on_bad_input() -> Iterator[None]:
    """Turn an `InputError` into its message and exit code 2. Also works as a decorator."""
    try:
        yield
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(EXIT_BAD_INPUT) from None
