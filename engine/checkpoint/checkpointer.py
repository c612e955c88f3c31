"""`DetectionCheckpointer`: fvcore's checkpointer, made safe."""

import functools
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from fvcore.common.checkpoint import Checkpointer
from torch import nn
from torch.optim import Optimizer

from engine import comm
from engine.parallel import strategy_of, unwrap_model
from engine.utils import InputError, PathManager
from engine.utils.devices import device_of
from engine.utils.file_io import write_text, writing
from engine.utils.tensors import tensors_in

from . import recovery, sharded
from .archive import FORMAT_VERSION, write_archive
from .background import BackgroundWork, Snapshots
from .devices import DEVICES_KEY, record_devices, restore_devices
from .finite import require_finite
from .joining import SpreadContent
from .loading import load_weights
from .plain import from_plain, to_plain
from .run_folder import RunFolder
from .sources import Source

logger = logging.getLogger(__name__)

_NUMBERED = re.compile(r".*_\d{7,}")  # under sharding, these are saved as folders


@dataclass(frozen=True)
class SaveOptions:
    """How a save goes about its work.

    Attributes:
        together: every rank takes part, so each one's own state can be gathered.
        background: return once the state is copied, and write while training goes on.
        latest: point `last_checkpoint` at the file.
        afterwards: runs on rank 0 once the file and the pointer are on disk.
    """

    together: bool = False
    background: bool = False
    latest: bool = True
    afterwards: Callable[[], None] | None = None


class DetectionCheckpointer(Checkpointer):
    """Saves and loads a model, with any objects that have `state_dict` and `load_state_dict`.

    Files are written atomically and verified when they are read.

    Args:
        model: the model, wrapped or not.
        save_dir: a local folder, or `s3://...`.
        save_to_disk: whether this process writes; by default only rank 0 does.
        checkpointables: the other objects, each saved under its keyword.
    """

    def __init__(
        self,
        model: nn.Module,
        save_dir: str = "",
        *,
        save_to_disk: bool | None = None,
        **checkpointables: Any,
    ) -> None:
        writes = comm.is_main_process() if save_to_disk is None else save_to_disk
        super().__init__(
            unwrap_model(model), os.fspath(save_dir), save_to_disk=writes, **checkpointables
        )
        self.path_manager = PathManager
        self.logger = logger
        self.resumed = False
        self._strategy = strategy_of(model)
        self._options = SaveOptions()
        self._snapshots = Snapshots()
        self._background = BackgroundWork()
        self._writers: Any = None  # the process group of the ranks' background threads

    # Saving

    def save(self, name: str, **kwargs: Any) -> None:
        """Write `name.pth`, with `kwargs` as extra entries, and return once it is on disk.

        One rank may call this alone, so it holds only that rank's random state: a run resumes from
        it, but not to the same bits. `save_together` has no such limit.
        """
        options = self._options
        if os.path.basename(name) != name:
            raise InputError(f"A checkpoint's name cannot hold a folder, as {name!r} does.")
        if self._strategy.sharded and not options.together:
            raise InputError(
                f"Under {self._strategy.name} no rank has the whole model, so one cannot save "
                "alone. Call checkpointer.save_together, and register its hook, on every rank."
            )
        writes = self.save_dir and self.save_to_disk
        content = self._collect(kwargs, options.together) if writes or options.together else {}
        if self._strategy.sharded and comm.broadcast(writes):
            self._start_sharded(name, SpreadContent(to_plain(content)), options)
        elif writes:
            content = self._set_aside(to_plain(content), options)
            self._background.start(lambda: self._write(name, content, options))
        if not options.background:
            self._background.wait()
            if options.together:
                comm.synchronize()

    def save_together(self, name: str, **kwargs: Any) -> None:
        """Like `save`, with the state of every rank. All ranks must call this."""
        with self.saving(SaveOptions(together=True)):
            self.save(name, **kwargs)

    @contextmanager
    def saving(self, options: SaveOptions) -> Iterator[None]:
        """Have `save` follow `options` within the block."""
        before, self._options = self._options, options
        try:
            yield
        finally:
            self._options = before

    def wait(self, block: bool = True) -> None:
        """Wait for a save in the background and raise its error; without `block`, only raise."""
        self._background.wait() if block else self._background.check()

    def _collect(self, extras: dict[str, Any], together: bool) -> dict[str, Any]:
        content = {
            "format_version": FORMAT_VERSION,
            "model": self._strategy.model_state(self.model),
        }
        if metadata := getattr(self.model, "checkpoint_metadata", None):
            content["metadata"] = metadata
        for key, each in self.checkpointables.items():
            gathers = together and hasattr(each, "gather_state_dict")
            if isinstance(each, Optimizer):
                state = self._strategy.optimizer_state(each)
            else:
                state = each.gather_state_dict() if gathers else each.state_dict()
            content[key] = state
            if isinstance(state, dict) and "iteration" in state:
                content["iteration"] = state["iteration"]
        if devices := record_devices(self._states_with_devices(content), device_of(self.model)):
            content[DEVICES_KEY] = devices
        return content | extras

    def _states_with_devices(self, content: dict[str, Any]) -> dict[str, Any]:
        """The states in `content` whose tensors must be moved back to their devices on loading."""
        parts = {}
        for key, each in {"model": self.model, **self.checkpointables}.items():
            state = content[key]
            if isinstance(each, nn.Module) and isinstance(state, Mapping):  # it copies its weights
                parts[key] = {k: v for k, v in state.items() if str(k).endswith("_extra_state")}
            elif not hasattr(each, "gather_state_dict"):  # a trainer records each rank's devices
                parts[key] = state
        return parts

    def _set_aside(self, state: Any, options: SaveOptions) -> Any:
        """`state` in host memory, and in the background a copy that training does not change."""
        self._background.wait()
        return self._snapshots.take(state) if options.background else _on_cpu(state)

    def _start_sharded(self, name: str, spread: SpreadContent, options: SaveOptions) -> None:
        """Have each rank write its shards of a periodic checkpoint, and rank 0 any other whole."""
        self._background.wait()
        path, is_main = self._path(name), comm.is_main_process()
        partial = sharded.start_folder(path) if _NUMBERED.fullmatch(name) else None
        spread.rest = spread.rest if is_main else {"model": {}}
        if partial is None:
            spread.rest = self._set_aside(spread.rest, options)
            if content := spread.join():
                self._background.start(lambda: self._write(name, content, options))
            return
        spread.rest, spread.own = self._set_aside((spread.rest, spread.own), options)
        own = {piece.path[1]: v for piece, v in spread.own.items() if piece.path[0] == "model"}
        # The thread's collectives must not mingle with those of training.
        self._writers = self._writers or comm.new_group(backend="gloo")

        def write() -> None:
            check = functools.partial(require_finite, self.model, spread.rest["model"] | own, path)
            sharded.write_folder(spread, partial, path, self._writers, check)
            if is_main:
                self._announce(name, options)

        self._background.start(write)

    def _path(self, name: str) -> str:
        return os.path.join(self.save_dir, f"{name}.pth")

    def _write(self, name: str, content: dict[str, Any], options: SaveOptions) -> None:
        path = self._path(name)
        require_finite(self.model, content["model"], path)
        write = sharded.replace_with_file if sharded.is_sharded(path) else write_archive
        write(content, path)
        self._announce(name, options)

    def _announce(self, name: str, options: SaveOptions) -> None:
        if options.latest and name != "model_best":
            self.tag_last_checkpoint(f"{name}.pth")
        logger.info("Saved %s", self._path(name))
        if options.afterwards:
            options.afterwards()

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        pointer = os.path.join(self.save_dir, recovery.POINTER)
        with writing(pointer):
            write_text(pointer, last_filename_basename)

    # Loading

    def has_checkpoint(self) -> bool:
        return bool(self.save_dir) and recovery.has_checkpoint(self.save_dir)

    def get_checkpoint_file(self) -> str:
        name = recovery.read_pointer(self.save_dir, self.path_manager)
        return os.path.join(self.save_dir, name) if name else ""

    def load(
        self, path: str, checkpointables: list[str] | None = None, *, strict: bool = False
    ) -> dict[str, Any]:
        """Load the file at `path`, if one is given, and return the entries that nothing took.

        Args:
            path: may end in `?matching_heuristics=True` to match keys by suffix, and in
                `trusted=True` to allow any pickle.
            checkpointables: the names of those to load besides the model; by default all.
            strict: refuse a file that lacks some of the model's weights.
        """
        self._background.wait()
        if not path:
            return {}
        source = Source.parse(path)
        content = source.read(source.local_path(self.path_manager))
        return self.restore(source, content, checkpointables, strict=strict)

    def resume_or_load(self, path: str, *, resume: bool = True) -> dict[str, Any]:
        """Resume from the newest good checkpoint, if asked and there is one; else load `path`.

        From `path` only the weights are taken. All ranks must call this, and all get the file
        that rank 0 sees. `self.resumed` tells which of the two happened.
        """
        self._background.wait()
        self.resumed = comm.broadcast(resume and self.has_checkpoint())
        if resume and not self.resumed and self.save_dir:
            logger.warning("There is no checkpoint in %s to resume: starting anew.", self.save_dir)
        # A file of weights alone would pass for a resume, and restart the run from iteration 0.
        needed = "trainer" if "trainer" in self.checkpointables else "model"
        run = self.save_dir if resume else ""
        found = recovery.find_checkpoint(run, path, self.path_manager, needed)
        only: list[str] | None = None if self.resumed else []
        extras = self.restore(*found, only, strict=self.resumed) if found else {}
        comm.synchronize()  # shards are read as they are needed, and the folder may move next
        folder = RunFolder.at(self.save_dir) if self.save_dir else None
        # While a job resumes, a call that does not is loading some other model, such as a teacher.
        if folder and (resume or not folder.meant_to_resume):
            folder.begin(extras.get("iteration", -1) + 1 if self.resumed else None)
        return extras

    def restore(
        self, source: Source, content: dict[str, Any], names: list[str] | None, *, strict: bool
    ) -> dict[str, Any]:
        """Hand a checkpoint's `content` to the model and to the checkpointables of these names."""
        taken = [
            key for key in (self.checkpointables if names is None else names) if key in content
        ]
        for key in taken:
            if hasattr(self.checkpointables[key], "review_state_dict"):
                self.checkpointables[key].review_state_dict(content[key])
        placed = functools.partial(
            restore_devices, devices=content.get(DEVICES_KEY, {}), home=device_of(self.model)
        )
        weights = content | {"model": placed("model", content["model"])}
        load_weights(
            self.model, self._strategy, source, weights, strict, exact=strict and self.resumed
        )
        for key in taken:
            each = self.checkpointables[key]
            state = placed(key, from_plain(content[key], source.trusted))
            if isinstance(each, Optimizer):
                self._strategy.load_optimizer_state(each, state)
            else:
                each.load_state_dict(state)
        skipped = {"model", "format_version", DEVICES_KEY, *taken}
        # Another run's trainer state is of no use beside its weights, and may be large.
        return {
            key: value
            if key in ("trainer", *self.checkpointables)
            else from_plain(value, source.trusted)
            for key, value in content.items()
            if key not in skipped
        }


def _on_cpu(content: Any) -> Any:
    """A file with GPU tensors would not open on a machine without GPUs."""
    on_cpu = all(tensor.is_cpu for tensor in tensors_in(content))
    return content if on_cpu else Snapshots().take(content)
