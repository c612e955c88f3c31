"""Turning any loader into an endless iterator of batches on the device."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from engine import comm
from engine.mesh import Mesh
from engine.protocols import HasEpochSize, SetsEpoch, Stateful, implements
from engine.utils import InputError, to_device
from engine.utils.machines import world_sizes
from engine.utils.random_state import preserved_cpu_generators, snapshot_generators

from .duplicates import BATCHES_TO_COMPARE, FirstBatches, warn_of_identical_ranks
from .loaders import TrainLoader
from .readers.base import Position, Reader, State
from .readers.generators import PrivateGenerators
from .readers.indexed import IndexedReader, is_indexed
from .readers.stateful import DatasetStateReader, StatefulReader
from .readers.stateful_loader import StatefulLoader, has_state
from .readers.winding import WindingReader
from .replacement import BadSample, Replaced, Replacer
from .samplers import ShardSampler
from .workers import is_standard

logger = logging.getLogger(__name__)

_NOT_EXACT = "The resume is not exact. %s"


@dataclass(eq=False)
class Share:
    """This rank's share of the batches of `loader`, whose other attributes it has too.

    Iterating over it gives them without end.

    Attributes:
        batches_per_epoch: how many this rank gets in an epoch, if that is known.
        turn, turns: of each `turns` batches, this rank gets number `turn`.
        random: for a loader that is dealt, the states of the global generators that all ranks
            start its order from.
    """

    loader: Any
    batches_per_epoch: float | None = None
    turn: int = 0
    turns: int = 1
    random: dict[str, Any] | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __iter__(self) -> Iterator[Any]:
        return make_feed(self, torch.device("cpu"))


def make_feed(
    loader: Iterable[Any], device: torch.device | None, epoch: int = 0, mesh: Mesh | None = None
) -> "Feed":
    """Return the feed for `loader`.

    Args:
        device: where batches are put; None leaves them where they are.
        epoch: where to start, for a loader that does not count epochs itself.
        mesh: that of the model that the batches are for.
    """
    share = loader if isinstance(loader, Share) else Share(loader)
    if not isinstance(share.loader, TrainLoader):
        return EpochFeed(loader, share, device, epoch, mesh or Mesh())
    share.loader.use_mesh(mesh or Mesh())
    return StreamFeed(loader, share, device)


def length_of(loader: Any) -> int | None:
    """Return the number of batches in one pass over `loader`, if it has a length."""
    try:
        return len(loader)
    except TypeError:
        return None


class Feed:
    """The batches of `loader`, without end, and the position among them.

    Attributes:
        guard: a context that is entered around the loading of each batch.
        taken_indices: if set to a list, it gets each batch's indices; none for a loader without.
    """

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.guard: AbstractContextManager[None] = nullcontext()
        self.taken_indices: list[list[Any]] | None = None
        self._first_batches: FirstBatches | None = None  # if they may be another rank's too
        self._report: Callable[[list[BadSample]], None] | None = None

    @property
    def epoch(self) -> int:
        """The number of finished epochs. Without a length, the end of one is noticed late."""
        raise NotImplementedError

    @property
    def needs_generators(self) -> bool:
        """Whether an exact `rewind` of the next step needs the random generators restored too."""
        return False

    def ends_epochs_together(self) -> bool:
        """Return whether all ranks' epochs have one known length. All ranks must call this."""
        lengths = comm.all_gather(self._epoch_length())
        return len(lengths) == 1 or (len(set(lengths)) == 1 and None not in lengths)

    def _epoch_length(self) -> int | None:
        return self.loader.epoch_size

    def start(self) -> None:
        """Start the loader, and warn if no resume can be exact. All ranks must call this."""
        for reason in dict.fromkeys(filter(None, comm.all_gather(self._start()))):
            logger.warning("A resume of this run is not exact. %s", reason)
        if len(world_sizes()) > 1 and self._depends_on_ranks():
            logger.warning(
                "This loader's samples depend on the number of ranks, so when a machine leaves or "
                "joins, the steps get other samples and may get another batch size. To keep both, "
                "use build_train_loader, with a map-style data set that is the same on all ranks."
            )

    def _depends_on_ranks(self) -> bool:
        return True

    def _start(self) -> str | None:
        """Return why a resume cannot be exact, if that is known."""
        return None

    def steps_before_comparing(self) -> int | None:
        """Return when to call `compare_ranks`, if it is needed. All ranks must call this."""
        is_needed = comm.get_world_size() > 1 and any(comm.all_gather(bool(self._first_batches)))
        return BATCHES_TO_COMPARE if is_needed else None

    def compare_ranks(self, mesh: Mesh) -> None:
        """Warn if ranks have got the same batches so far. All ranks must call this."""
        warn_of_identical_ranks(self._first_batches, mesh)

    def why_no_replacement(self) -> str | None:
        """Return why `replace_samples` cannot be used, and the cure."""
        return None

    def replace_samples(
        self, replacer: Replacer, report: Callable[[list[BadSample]], None] | None = None
    ) -> None:
        """Use `replacer`, and `report` a batch's bad samples when it is taken. Call this first."""
        self._source.replacer, self._report = replacer, report

    @property
    def _source(self) -> TrainLoader | Reader:
        raise NotImplementedError

    @property
    def replaced(self) -> Replaced | None:
        """The latest batch with its true indices, if samples in it were replaced."""
        return self._source.replaced

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        with self.guard:
            batch = self._load()
            if self._report and self.replaced:
                self._report(self.replaced.bad_samples)
            if self.taken_indices is not None:
                indices = self.replaced.indices if self.replaced else self._latest_indices()
                plain = [each.tolist() if hasattr(each, "tolist") else each for each in indices]
                self.taken_indices.append(plain)
            return batch

    def _latest_indices(self) -> list[Any]:
        raise NotImplementedError

    def _load(self) -> Any:
        raise NotImplementedError

    def mark(self) -> None:
        """Record the position for `rewind`. Call this once in each step."""
        raise NotImplementedError

    def rewind(self) -> None:
        """Return to the marked position, after a batch may have failed to load."""
        raise NotImplementedError

    def pass_over(self, batches: int) -> None:
        """Start after this many `batches` of each rank, if the loader can without loading them."""

    def state_dict(self) -> State:
        """Return the position. Its `inexact`, if any, says why a resume from it is not exact."""
        raise NotImplementedError

    def load_state_dict(self, state: State) -> None:
        raise NotImplementedError


class StreamFeed(Feed):
    """A `TrainLoader` is already endless, has a position, and moves its batches to the device."""

    def __init__(self, loader: Any, share: Share, device: torch.device | None) -> None:
        super().__init__(loader)
        self._stream: TrainLoader = share.loader
        self._stream.device = device
        self._iterator: Iterator[Any] | None = None
        self.mark()

    @property
    def epoch(self) -> int:
        return self._stream.position // self._stream.sampler.epoch_size

    @property
    def _source(self) -> TrainLoader:
        return self._stream

    def _depends_on_ranks(self) -> bool:
        return isinstance(self._stream.sampler, ShardSampler)

    def _load(self) -> Any:
        if self._iterator is None:
            self._iterator = iter(self._stream)
        return next(self._iterator)

    def _latest_indices(self) -> list[Any]:
        return self._stream.latest_indices()

    def mark(self) -> None:
        self._marked_position = self._stream.position

    def rewind(self) -> None:
        self._iterator, self._stream.position = None, self._marked_position

    def pass_over(self, batches: int) -> None:
        self._iterator, self._stream.position = None, batches * self._stream.stride

    def state_dict(self) -> State:
        return {"passes": self.epoch, "taken": 0, "loader": self._stream.state_dict()}

    def load_state_dict(self, state: State) -> None:
        self._iterator = None
        if "loader" in state:
            self._stream.load_state_dict(state["loader"])
        else:
            logger.warning(_NOT_EXACT, "The checkpoint has no position for this kind of loader.")


class EpochFeed(Feed):
    """Makes one pass over the loader after another, and calls `set_epoch` before each.

    Batches that are dealt are counted on every rank, so all ranks have the same position.
    """

    def __init__(
        self, loader: Any, share: Share, device: torch.device | None, epoch: int, mesh: Mesh
    ) -> None:
        super().__init__(loader)
        self._share, self._device, self._mesh = share, device, mesh
        self._private = PrivateGenerators(share.random) if share.random else None
        self._reader = _reader_for(share.loader)(share.loader, self._private)
        self._length = length_of(share.loader)
        self._passes, self._taken, self._turn = epoch, 0, 0
        self._is_open = self._is_examined = False
        self._saved: State | None = None  # of the reader, which `_open` has yet to reach
        self._first_batches = FirstBatches(share.loader) if share.turns == 1 else None
        # Opening a pass draws, even from a loader that needs no generators in other steps.
        self._restore_generators: Callable[[], None] | None = None
        self.mark()

    @property
    def epoch(self) -> int:
        return self._passes + (0 < self._taken == self._length)

    @property
    def needs_generators(self) -> bool:
        return not self._private and (self._reader.draws or not self._taken)

    @property
    def _source(self) -> Reader:
        return self._reader

    def why_no_replacement(self) -> str | None:
        return self._reader.why_no_replacement()

    def _epoch_length(self) -> int | None:
        if implements(self.loader, HasEpochSize):
            return self.loader.epoch_size
        return -1 if self._private else self._length

    def _start(self) -> str | None:
        if not self._is_open:
            self._open(examine=not self._is_examined)
            self._is_examined = True
        return self._reader.inexact

    def _open(self, examine: bool = False) -> None:
        share, loader = self._share, self._share.loader
        batch_sampler = getattr(loader, "batch_sampler", None)
        parts: list[Any] = [loader, batch_sampler, getattr(batch_sampler, "sampler", None)]
        parts += [getattr(loader, name, None) for name in ("sampler", "dataset")]
        for part in {id(part): part for part in parts}.values():
            if implements(part, SetsEpoch):
                part.set_epoch(self._passes)
        if examine:
            self._reader.examine()
        first = self._taken + (share.turn - self._turn) % share.turns
        position = Position(self._passes, self._taken, range(first, sys.maxsize, share.turns))
        with preserved_cpu_generators() if self._saved else nullcontext():
            self._reader.open(position, self._saved)
        self._is_open, self._saved = True, None

    def _load(self) -> Any:
        turn, turns = self._share.turn, self._share.turns
        while self._turn != turn:
            self._advance(self._reader.skip)
        batch, self._indices = self._advance(self._reader.read), self._reader.indices
        if self._first_batches and not self._first_batches.is_complete:
            self._first_batches.add(batch, self._reader.indices)
        for _ in range(turns - turn - 1):
            self._advance(self._reader.skip)
        return batch if self._device is None else to_device(batch, self._device)

    def _latest_indices(self) -> list[Any]:
        if self._indices is None:
            return []
        is_batch = self._share.loader.batch_sampler is not None or isinstance(self._indices, list)
        return list(self._indices) if is_batch else [self._indices]

    def _advance(self, take: Callable[[], Any]) -> Any:
        for _ in range(2):  # the rest of this pass, then a new one
            if not self._is_open:
                self._restore_generators = self._restore_generators or snapshot_generators(())
                self._open()
            turn = self._turn  # a batch that fails is used up too, if the step goes on
            self._taken, self._turn = self._taken + 1, (turn + 1) % self._share.turns
            try:
                return take()
            except StopIteration:
                self._passes, self._taken, self._turn = self._passes + 1, 0, turn
                self._is_open = False
        raise InputError(
            "The training loader yields no batch. Check that the data is not empty or, with "
            "drop_last, smaller than a batch; a generator must last as long as the training."
        )

    def mark(self) -> None:
        self._mark = (self._passes, self._taken, self._saved)
        self._marked_state = self._reader.mark(self._taken) if self._is_open else None
        self._restore_generators = None

    def rewind(self) -> None:
        self._passes, self._taken, self._saved = self._mark
        self._is_open, self._turn = False, 0
        if self._marked_state:
            self._saved = self._marked_state()
            if self._saved is None:
                self._reader.inexact = "The loader's state could not be copied before the step."
                logger.warning(_NOT_EXACT, self._reader.inexact)
        if self._restore_generators:
            self._restore_generators()

    def _setup(self) -> dict[str, Any]:
        ranks = "any" if self._private else self._mesh.data_size
        return {"ranks": ranks, "batches": self._length} | self._reader.setup()

    def state_dict(self) -> State:
        reader = self._reader
        saved = reader.state() if self._is_open else reader.state_before_opening(self._saved)
        return {
            "passes": self._passes,
            "taken": self._taken,
            "setup": self._setup(),
            "inexact": reader.inexact,
            reader.key: saved,
        }

    def load_state_dict(self, state: State) -> None:
        loader = self._share.loader
        if "loader" in state and isinstance(loader, StatefulLoader):  # from version 0.1
            state = state | {DatasetStateReader.key: state, "setup": {"workers": 0}}
        elif "loader" in state:
            state = state | {StatefulReader.key: state}
        if StatefulReader.key in state and implements(loader, Stateful):
            self._reader = StatefulReader(loader, self._private)
        self._passes, self._taken, self._turn = state["passes"], state["taken"], 0
        self._is_open, self._saved = False, None
        if self._reader.key not in state:
            self._taken = 0
            reason = "The checkpoint has no position for this loader, so its epoch starts again."
            logger.warning(_NOT_EXACT, reason)
        elif saved := state[self._reader.key]:
            self._saved = self._reader.load(saved, self._adapt_to_changes(state.get("setup", {})))
            if isinstance(self._reader, StatefulReader) and not self._saved:
                self._taken = 0
        if isinstance(self._reader, DatasetStateReader) and "inexact" in state:
            self._is_examined, self._reader.inexact = True, state["inexact"]
        self.mark()

    def _adapt_to_changes(self, saved: dict[str, Any]) -> set[str]:
        """Warn of the settings that differ from the `saved` ones, and return their names."""
        now = self._setup()
        changed = {name for name in now if saved.get(name, now[name]) != now[name]}
        if isinstance(self._reader, StatefulReader):
            changed.discard("batches")  # its state says where it is
        elif changed and saved["batches"] and self._length:
            self._taken = self._taken * self._length // saved["batches"]
        elif "ranks" in changed and "any" not in (saved["ranks"], now["ranks"]):
            self._taken = self._taken * saved["ranks"] // now["ranks"]
        if changed:
            changes = [f"{name} from {saved[name]} to {now[name]}" for name in sorted(changed)]
            reason = f"The loader's order depends on what has changed: {', '.join(changes)}."
            logger.warning(_NOT_EXACT, reason)
        return changed


def _reader_for(loader: Any) -> type[Reader]:
    if is_indexed(loader):
        return IndexedReader
    if isinstance(loader, StatefulLoader) or (is_standard(loader) and has_state(loader.dataset)):
        return DatasetStateReader
    # torchdata would save the state of the data set's iterator, but a generator has none.
    if is_standard(loader) and inspect.isgeneratorfunction(
        getattr(loader.dataset, "__iter__", None)
    ):
        return WindingReader
    return StatefulReader if implements(loader, Stateful) else WindingReader
