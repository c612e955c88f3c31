"""Loads a batch with other samples in the places of those that fail to load."""

import itertools
import operator
import pickle
import re
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch.utils.data import get_worker_info

from engine.utils import InputError
from engine.utils.notes import add_note
from engine.utils.urls import redact_urls

from .failed_samples import noted_file


class BadSample(NamedTuple):
    """A sample that failed to load. `description` has the type and the message of `error`."""

    sample: int | str
    file: str | None
    description: str
    error: Exception


class Replaced(NamedTuple):
    """A batch that had bad samples, with the indices of the samples that it holds."""

    batch: Any
    indices: list[Any]
    bad_samples: list[BadSample]


class BatchSource(Protocol):
    """What loads a batch, given a `key` that stands for its position."""

    @property
    def dataset(self) -> Any: ...

    def snapshot(self) -> Callable[[], object]:
        """Return a function that undoes the random draws that loading makes from here on."""

    def load(self, key: Any, indices: Any) -> Any:
        """Return the batch of the samples `indices`."""

    def try_sample(self, key: Any, place: int, index: Any) -> None:
        """Load the sample `index` alone, for this `place` of the batch. Do not collate it."""

    def substitutes(self, key: Any, place: int, indices: Any) -> Iterator[Any]:
        """Yield the indices that may take this `place`, in the order in which to try them."""


@dataclass(frozen=True)
class Replacer:
    """Replaces samples where they are loaded, which may be a worker. It remembers none of them.

    Attributes:
        limit: a batch with more distinct bad samples than this fails.
        blames_sample: returns whether an error is the fault of the sample that raised it.
    """

    limit: int
    blames_sample: Callable[[BaseException], bool]

    def load(self, source: BatchSource, key: Any, indices: Any) -> Any:
        """Return the batch, as a `Replaced` if it had bad samples.

        It is the batch that `source` would give if its sampler had chosen the substitutes.
        """
        restore = source.snapshot()
        try:
            return source.load(key, indices)
        except Exception as error:
            if not self.blames_sample(error):
                raise
        restore()
        bad: dict[int | str, BadSample] = {}
        good = [self._choose(source, key, place, indices, bad) for place in range(len(indices))]
        restore()
        return Replaced(source.load(key, good), good, list(map(_sendable, bad.values())))

    def _choose(
        self, source: BatchSource, key: Any, place: int, indices: Any, bad: dict[Any, BadSample]
    ) -> Any:
        """Return the first index that loads in this `place`, and add those before it to `bad`."""
        restore, own = source.snapshot(), indices[place]
        for index in itertools.chain([own], source.substitutes(key, place, indices)):
            try:
                source.try_sample(key, place, index)
                return index
            except Exception as error:
                if not self.blames_sample(error):
                    raise
                name = _plain(index)
                file = noted_file(error, source.dataset, name)
                bad.setdefault(name, BadSample(name, file, _describe(error), error))
                if len(bad) > self.limit:
                    self.over_limit(error)
                    raise
            restore()
        last = bad[_plain(own)].error
        add_note(last, "None of the samples that could replace it loads.")
        raise last

    def over_limit(self, error: Exception) -> Exception:
        """Return `error`, with a note that its sample is one too many."""
        add_note(
            error,
            f"More samples have failed to load than the {self.limit} that RECOVERY.BAD_SAMPLES "
            "allows. Repair the data or raise that limit, then resume.",
        )
        return error


def from_random_start(indices: Any, seed: int) -> Iterator[Any]:
    """Yield all of `indices`, starting at one that `seed` selects."""
    return (indices[(seed + offset) % len(indices)] for offset in range(len(indices)))


def _plain(index: Any) -> int | str:
    """A user's sampler may give NumPy's integers, or keys of any type."""
    try:
        return operator.index(index)
    except TypeError:
        return str(index)


def _describe(error: Exception) -> str:
    """An object's address is left out, since it differs from one launch to the next."""
    message = re.sub(r" at 0x[0-9a-f]+", "", " ".join(str(error).split()))
    return f"{type(error).__name__}: {redact_urls(message)[:500]}"


def _sendable(bad: BadSample) -> BadSample:
    """Pickling an error drops its traceback, and fails for some classes."""
    if not get_worker_info() or type(bad.error) is InputError:
        return bad
    try:
        error = pickle.loads(pickle.dumps(bad.error))
    except Exception:
        error = RuntimeError(bad.description)
    text = "".join(traceback.format_tb(bad.error.__traceback__)).rstrip()
    add_note(error, f"It was raised in a loader worker:\n{text}")
    return bad._replace(error=error)
