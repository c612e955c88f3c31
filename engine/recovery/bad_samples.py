"""Counts and records the training samples that the loaders have replaced."""

import errno
import socket
from collections.abc import Iterator
from typing import Any

from engine import comm
from engine.data import is_shard
from engine.data.failed_samples import is_from_loading
from engine.data.feed import Feed, make_feed
from engine.data.replacement import BadSample, Replacer
from engine.loop.step_recovery import StepRecovery
from engine.memory.out_of_memory import allocator_error
from engine.utils import InputError
from engine.utils.errors import OutageError
from engine.utils.notes import EXHAUSTION_SYMPTOMS, add_note

from .incidents import Incidents

Key = tuple[int | None, int | str]  # the shard, if the data set is one, and the index

# Another sample would fail in the same way, or the same sample would load at another time.
_SYSTEM_ERRORS = (OutageError, ConnectionError, TimeoutError, socket.gaierror, ImportError)
_SYSTEM_ERRNOS = {
    *(errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.EAGAIN, errno.EINTR),
    *(errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ENETDOWN, errno.ENETUNREACH),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH),
}
_SYSTEM_SYMPTOMS = (*EXHAUSTION_SYMPTOMS, "DataLoader worker (pid", "CUDA error")


def blames_sample(error: BaseException) -> bool:
    """Return whether neither `error` nor one of its causes is a fault of the system."""
    return not any(
        isinstance(each, _SYSTEM_ERRORS)
        or not isinstance(each, Exception)  # a signal
        or getattr(each, "errno", None) in _SYSTEM_ERRNOS
        or any(symptom in str(each) for symptom in _SYSTEM_SYMPTOMS)
        or allocator_error(each)
        for each in _with_causes(error)
    )


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def first_batch(loader: Any, limit: int) -> Any:
    """Return a batch to try a model on. Its bad samples are recorded when training meets them."""
    if limit and not (feed := make_feed(loader, None)).why_no_replacement():
        feed.replace_samples(Replacer(limit, blames_sample))
        return next(feed)
    return next(iter(loader))


def suggest_key(trainer: Any, error: BaseException) -> None:
    """Name the key in an error of loading, if it would have let `trainer` go on."""
    can_replace = not trainer._data_feed.why_no_replacement()
    if can_replace and is_from_loading(error) and blames_sample(error):
        add_note(
            error, "RECOVERY.BAD_SAMPLES 10 would replace up to 10 such samples, and carry on."
        )


class BadSamples(StepRecovery):
    """Allows `limit` distinct bad samples over all ranks. The incidents are its only state."""

    def __init__(self, incidents: Incidents, limit: int) -> None:
        self._incidents = incidents
        self._replacer = Replacer(limit, blames_sample)
        self._known: set[Key] = set()
        self._new: dict[Key, BadSample] = {}  # on this rank, since they were last shared
        self._in_step = self._has_shared = False

    def watch(self, feed: Feed) -> None:
        """Make `feed` replace its bad samples. Call this before it starts."""
        if reason := feed.why_no_replacement():
            raise InputError(f"RECOVERY.BAD_SAMPLES cannot be used. {reason}, or set the key to 0.")
        dataset = feed.loader.dataset
        feed.replace_samples(self._replacer, lambda found: self._add(found, is_shard(dataset)))

    def start(self, trainer: Any) -> None:
        self._trainer, self._new = trainer, {}
        records = self._incidents.of_kind("bad_sample")
        self._known = {(record.get("shard"), record["sample"]) for record in records}

    def before_step(self) -> None:
        self._in_step, self._has_shared = True, False

    def after_load(self) -> None:
        if self._in_step:  # a hook may take batches on one rank alone
            self.share_bad_samples()

    def end_step(self, reads_device: bool) -> bool:
        if not self._has_shared:  # a subclass's step may not call `next_batches`
            self.share_bad_samples()
        self._in_step = False
        return True

    def share_bad_samples(self) -> None:
        """Record the new bad samples of all ranks, or end the run. All ranks must call this."""
        trainer, self._has_shared = self._trainer, True
        if not trainer._stopping.any_rank(bool(self._new)):
            return
        own, self._new = self._new, {}
        by_rank = comm.all_gather({key: (bad.file, bad.description) for key, bad in own.items()})
        found = {key: details for each in by_rank[::-1] for key, details in each.items()}
        keys, room = sorted(found), max(self._replacer.limit - len(self._known), 0)
        if len(keys) > room:
            bad = own.get(keys[room])
            error = self._replacer.over_limit(bad.error) if bad else None
            trainer._step_context.loading.fail_together(error)
        for key in keys[:room]:
            self._record(key, *found[key])

    def _add(self, found: list[BadSample], is_of_shard: bool) -> None:
        shard = self._trainer.strategy.mesh.data_rank if is_of_shard else None
        for bad in found:
            if (key := (shard, bad.sample)) not in self._known and key not in self._new:
                if len(self._known) + len(self._new) >= self._replacer.limit:
                    raise self._replacer.over_limit(bad.error)
                self._new[key] = bad

    def _record(self, key: Key, file: str | None, error: str) -> None:
        self._known.add(key)
        shard, sample = key
        name = f"Sample {sample}" + ("" if shard is None else f" of shard {shard}")
        name += f", from {file}," if file else ""
        message = f"{name} failed to load, so others take its place. {error}"
        details = {"sample": sample, "shard": shard, "file": file, "error": error}
        known: dict[str, Any] = {
            name: value for name, value in details.items() if value is not None
        }
        self._incidents.add(self._trainer.iter, "bad_sample", "replace", message, **known)
