"""`DetectionCheckpointer`: what goes into a checkpoint, and where it goes on loading."""

import functools
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from fvcore.common.checkpoint import Checkpointer, _IncompatibleKeys
from torch import nn
from torch.optim import Optimizer

from engine import comm
from engine.parallel import strategy_of, unwrap_model
from engine.parallel.lazy import lazy_names
from engine.parallel.optimizer_state import saved_groups
from engine.protocols import GathersState, HasMetadata, ReviewsState, ScattersState, implements
from engine.utils import InputError, PathManager
from engine.utils.current_run import announce_write, run_in
from engine.utils.devices import device_of
from engine.utils.errors import first_few
from engine.utils.explaining import is_explaining, refuse_other_folder
from engine.utils.file_io import report_write_errors, write_text
from engine.utils.urls import redact_urls

from .archive import FORMAT_VERSION
from .classes import classes_in, classes_of, require_same_classes
from .frozen import FROZEN_KEY, FrozenWeights, LeftOut, left_out_of, with_placeholders
from .matching import match_weights
from .resized import RESIZED_KEY, ResizedBuffers
from .serialization import DEVICES_KEY, from_plain, record_devices, restore_devices, to_plain
from .sharded import is_sharded
from .sources import POINTER, Source, find_checkpoint, has_checkpoint, read_pointer
from .tied import names_with_values, warn_if_untied
from .writer import CheckpointWriter

logger = logging.getLogger(__name__)

# The entries of a checkpoint that loading its weights needs.
WEIGHT_KEYS = ("model", DEVICES_KEY, FROZEN_KEY, RESIZED_KEY)


@dataclass(frozen=True)
class SaveOptions:
    """How to save a checkpoint.

    Attributes:
        together: all ranks make the call, so the state of each one is gathered.
        background: return once the state is copied, and write it while training continues.
        latest: point `last_checkpoint` at the file.
        on_written: runs on rank 0, in the writer's thread, once the file and the pointer are saved.
        as_folder: under a sharded strategy, let each rank write its own shards.
        periodic: the file is only for resuming, so it may leave out frozen parameters.
    """

    together: bool = False
    background: bool = False
    latest: bool = True
    on_written: Callable[[], None] | None = None
    as_folder: bool = False
    periodic: bool = False


class DetectionCheckpointer(Checkpointer):
    """Saves and loads a model, with any objects that have `state_dict` and `load_state_dict`.

    Files are written atomically and verified when they are read.

    Args:
        model: the model, wrapped or not.
        save_dir: a local folder, or `s3://...`.
        save_to_disk: whether this process writes. By default only rank 0 does.
        save_frozen: False leaves out of periodic checkpoints the frozen parameters that are as
            `resume_or_load` left them in a new run, and keeps their checksums.
        checkpointables: the other objects, each saved under its keyword.

    Attributes:
        resumed: whether the last `resume_or_load` resumed.
        saved_by_name: the names of this launch's checkpoints that are not periodic ones.
    """

    def __init__(
        self,
        model: nn.Module,
        save_dir: str = "",
        *,
        save_to_disk: bool | None = None,
        save_frozen: bool = True,
        **checkpointables: Any,
    ) -> None:
        refuse_other_folder(os.fspath(save_dir))
        writes = comm.is_main_process() if save_to_disk is None else save_to_disk
        writes = writes and not is_explaining()
        super().__init__(
            unwrap_model(model), os.fspath(save_dir), save_to_disk=writes, **checkpointables
        )
        self.path_manager = PathManager
        self.logger = logger
        self.resumed = False
        self.saved_by_name: set[str] = set()
        self._strategy = strategy_of(model)
        self._writer = CheckpointWriter(self.model)
        self._options = SaveOptions()
        self._source, self._is_strict = Source(""), False  # see `_loading`
        self._save_frozen = save_frozen
        self._frozen = FrozenWeights(self.model, self._strategy)
        self._resized = ResizedBuffers(self.model, self._strategy)

    # Saving

    def record_initial_weights(self) -> None:
        """Take the present weights as those that every launch starts with, unless that is done."""
        if not self._save_frozen and self._frozen.initial is None:
            self._frozen.record_initial()

    def resized_buffers(self) -> list[str]:
        """Return the buffers that have a new shape. Under a sharded strategy, all ranks call it."""
        return self._resized.names()

    def save_with_options(self, name: str, options: SaveOptions, /, **extras: Any) -> None:
        """Write `name.pth` as `options` say, with `extras` as further entries."""
        if os.path.basename(name) != name:
            raise InputError(f"A checkpoint's name cannot hold a folder, as {name!r} does.")
        if self._strategy.sharded and not options.together:
            raise InputError(
                f"Under {self._strategy.name} no rank has the whole model, so one cannot save "
                "alone. Call checkpointer.save_together, and register its hook, on every rank."
            )
        path = os.path.join(self.save_dir, f"{name}.pth")
        writes = bool(self.save_dir and self.save_to_disk)
        self.saved_by_name.update(() if options.periodic else [name])
        announce_write(path)  # in a script with no trainer, this may start the run
        content = {}
        if writes or options.together:  # a rank that does not write still joins the collectives
            content = self._collect(options.together, extras)
            if options.periodic and not self._save_frozen:
                self._frozen.leave_out(content)
        on_written = functools.partial(self._update_pointer_and_notify, path, options)
        if self._strategy.sharded and comm.broadcast(writes):
            self._writer.write_shards(
                to_plain(content),
                path,
                as_folder=options.as_folder,
                copy=options.background,
                on_written=on_written,
            )
        elif writes:
            self._writer.write_whole(
                to_plain(content), path, copy=options.background, on_written=on_written
            )
        if not options.background:
            self._writer.wait()
            if options.together:
                comm.synchronize()

    def _collect(self, together: bool, extras: dict[str, Any]) -> dict[str, Any]:
        """With `together`, this starts collectives, and raises if a recent loss is not finite."""
        model = self.model
        content = {"format_version": FORMAT_VERSION, "model": self._strategy.model_state(model)}
        if resized := self._resized.names():
            content[RESIZED_KEY] = resized
        if implements(model, HasMetadata) and model.checkpoint_metadata:
            content["metadata"] = model.checkpoint_metadata
        for key, each in self.checkpointables.items():
            if isinstance(each, Optimizer):
                state = self._strategy.optimizer_state(each)
            elif together and implements(each, GathersState):  # a trainer
                state = each.gather_state_dict()
            else:
                state = extras[key] if key in extras else each.state_dict()
            content[key] = state
            if isinstance(state, dict) and "iteration" in state:
                content["iteration"] = state["iteration"]
        owners = {"model": self.model, **self.checkpointables}
        states = {key: _without_weights(each, content[key]) for key, each in owners.items()}
        if devices := record_devices(states, device_of(self.model)):
            content[DEVICES_KEY] = devices
        return content | extras

    def _update_pointer_and_notify(self, path: str, options: SaveOptions) -> None:
        """The writer's thread calls this once the checkpoint is on disk."""
        if options.latest:
            self.tag_last_checkpoint(os.path.basename(path))
        logger.info("Saved %s", path)
        if options.on_written:
            options.on_written()

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        pointer = os.path.join(self.save_dir, POINTER)
        with report_write_errors(pointer):
            write_text(pointer, last_filename_basename)

    def wait(self, block: bool = True) -> None:
        """Wait for a background save and raise its error. Without `block`, only raise."""
        self._writer.wait(block)

    # fvcore's `save` takes a name and no options, and subclasses override it with that signature.

    def save(self, name: str, **kwargs: Any) -> None:
        """Write `name.pth`, with `kwargs` as further entries, and return once it is on disk.

        One rank may call this alone, so the file holds only that rank's random state. A run
        resumes from it, but not to the same bits; `save_together` has no such limit.
        `model_best` does not move `last_checkpoint`, and under a sharded strategy a name such as
        `model_0000099` is saved as a folder.
        """
        options = replace(
            self._options,
            latest=self._options.latest and name != "model_best",
            as_folder=bool(re.fullmatch(r".*_\d{7,}", name)),
        )
        self.save_with_options(name, options, **kwargs)

    def save_together(self, name: str, **kwargs: Any) -> None:
        """Like `save`, with the state of every rank. All ranks must call this."""
        with self.saving(SaveOptions(together=True)):
            self.save(name, **kwargs)

    @contextmanager
    def saving(self, options: SaveOptions) -> Iterator[None]:
        """Make `save` use `options` in the block. This gets them through an override of `save`."""
        before, self._options = self._options, options
        try:
            yield
        finally:
            self._options = before

    # Loading

    def has_checkpoint(self) -> bool:
        return bool(self.save_dir) and has_checkpoint(self.save_dir)

    def get_checkpoint_file(self) -> str:
        name = read_pointer(self.save_dir)
        return os.path.join(self.save_dir, name) if name else ""

    def resume_or_load(self, path: str, *, resume: bool = True) -> dict[str, Any]:
        """Resume from the newest good checkpoint, if asked and there is one, or else load `path`.

        Only the weights are taken from `path`. A resume reads it only for frozen parameters that
        checkpoints leave out. All ranks must call this, and all get the file that rank 0 sees.

        Returns:
            The file's other entries, such as `iteration`.
        """
        self._writer.wait()
        self.resumed = resumed = comm.broadcast(resume and self.has_checkpoint())
        if comm.broadcast(resume and bool(self.save_dir)) and not resumed:
            find_checkpoint(self.save_dir, "")  # it raises if another machine's disk has one
            logger.warning("There is no checkpoint in %s to resume: starting anew.", self.save_dir)
        extras = self.load_for_run(path, resumed)
        if not resumed and not self._save_frozen:
            self._frozen.record_initial()
        comm.synchronize()  # other ranks may still be reading shards, which a new run will move
        if self.save_dir and (run := run_in(self.save_dir)):
            run.on_load(resume, extras.get("iteration", -1) + 1 if resumed else None)
        return extras

    def load_for_run(self, path: str, resumes: bool) -> dict[str, Any]:
        """Do the loading of `resume_or_load`, once all ranks know whether the run `resumes`."""
        # Resuming from a file of weights alone would silently restart the run at iteration 0.
        needed = "trainer" if "trainer" in self.checkpointables else "model"
        folder = self.save_dir if resumes else ""
        if not (found := find_checkpoint(folder, path, self.path_manager, needed, self._read)):
            return {}
        source, content = replace(found[0], exact=resumes), found[1]
        if resumes:
            self.load_left_out(content, path)
        return self.restore(source, content, None if resumes else [], strict=resumes)

    def load_left_out(self, content: dict[str, Any], path: str) -> None:
        """Load the weights at `path`, if the run that saved `content` needs frozen ones from there.

        All ranks must call this.
        """
        if left_out := left_out_of(content):
            needed = bool(self._frozen.differing(left_out))
        else:  # the file is whole, but later ones should not have to be
            needed = not self._save_frozen and os.path.exists(path.partition("?")[0])
        if not comm.broadcast(needed):
            return
        if found := find_checkpoint("", path, self.path_manager, read=self._read):
            self.restore(*found, [], strict=False)
            self._frozen.initial = None

    def load(
        self, path: str, checkpointables: list[str] | None = None, *, strict: bool = False
    ) -> dict[str, Any]:
        """Load the file at `path`, if one is given.

        Args:
            path: may end in `?matching_heuristics=True` to match keys by suffix, and in
                `trusted=True` to allow any pickle.
            checkpointables: the names of those to load besides the model. By default all.
            strict: refuse a file that lacks some of the model's weights.

        Returns:
            The file's entries that were not loaded into an object.
        """
        self._writer.wait()
        if not path:
            return {}
        source = Source.parse(path)
        content = self._read(source, source.local_path(self.path_manager))
        return self.restore(source, content, checkpointables, strict=strict)

    def load_together(self, path: str) -> None:
        """Load a whole checkpoint of this run, as rank 0 sees it. All ranks must call this."""
        self._writer.wait()
        comm.synchronize()
        if found := find_checkpoint("", path, self.path_manager, read=self._read):
            self.restore(replace(found[0], exact=True), found[1], None, strict=True)
        comm.synchronize()  # other ranks may still be reading shards, which a save would replace

    def restore(
        self, source: Source, content: dict[str, Any], names: list[str] | None, *, strict: bool
    ) -> dict[str, Any]:
        """Like `load`, for a file that has been read."""
        names = list(self.checkpointables) if names is None else names
        targets = {key: self.checkpointables[key] for key in names if key in content}
        if source.exact and (classes := classes_of(self.model)):
            metadata = from_plain(content.get("metadata", {}), source.trusted)
            require_same_classes(classes_in(metadata), classes, "the model")
        for key, each in targets.items():
            if implements(each, ReviewsState):
                each.review_state_dict(content[key])
        on_saved_devices = functools.partial(
            restore_devices, devices=content.get(DEVICES_KEY, {}), home=device_of(self.model)
        )
        if targets:  # a run's state is being loaded, so its weights are not the initial ones
            self.record_initial_weights()
            self._frozen.continue_from(content)
        options = {"matching_heuristics": True} if source.matching_heuristics else {}
        with self._loading(source, strict):
            if incompatible := self._load_model(content | options):
                self._log_incompatible_keys(incompatible)
        # A trainer or a scheduler leaves alone an optimizer that has been loaded before it.
        for key in sorted(targets, key=lambda key: not _can_load_first(targets[key], content[key])):
            each = targets[key]
            state = on_saved_devices(key, from_plain(content[key], source.trusted))
            if isinstance(each, Optimizer):
                self._strategy.load_optimizer_state(each, state)
            elif implements(each, ScattersState):
                self.checkpointables[key].load_state_dict(each.scatter_state_dict(state))
            else:
                each.load_state_dict(state)
        # Another run's trainer state may be large, so it is returned without being copied.
        as_stored = {"trainer", *self.checkpointables}
        return {
            key: value if key in as_stored else from_plain(value, source.trusted)
            for key, value in content.items()
            if key not in {*WEIGHT_KEYS, "format_version", *targets}
        }

    # Subclasses override fvcore's `_load_file` and `_load_model`, which take no options either.

    @contextmanager
    def _loading(self, source: Source, strict: bool = False) -> Iterator[None]:
        self._source, self._is_strict = source, strict
        try:
            yield
        finally:
            self._source, self._is_strict = Source(""), False

    def _read(self, source: Source, local_path: str, verify: bool = True) -> dict[str, Any]:
        if getattr(self._load_file, "__func__", None) is _BUILT_IN_LOAD or is_sharded(local_path):
            return source.read(local_path, verify)
        with self._loading(source):
            return source.read_with(self._load_file, local_path, verify)

    def _load_file(self, f: str) -> dict[str, Any]:
        """Return the content of a local file, with the weights under "model"."""
        return replace(self._source, path=self._source.path or f).read(f)

    def _load_model(self, checkpoint: Any) -> Any:
        """Load the weights of a file's content into the model."""
        by_suffix = checkpoint.get("matching_heuristics") is True
        source = replace(self._source, matching_heuristics=by_suffix)
        devices, home = checkpoint.get(DEVICES_KEY, {}), device_of(self.model)
        weights = restore_devices("model", checkpoint["model"], devices, home)
        weights = with_placeholders(checkpoint, weights)
        self._resized.adopt(weights, checkpoint.get(RESIZED_KEY, []), self._is_strict)
        self._load_weights(source, weights, self._is_strict)
        return _IncompatibleKeys([], [], [])  # they have been reported

    def _load_weights(self, source: Source, weights: Mapping[str, Any], strict: bool) -> None:
        shapes = self._strategy.model_shapes(self.model)
        if not shapes and not weights:
            return
        by_suffix = source.matching_heuristics
        match = match_weights(shapes, weights, by_suffix=by_suffix, source=source.path)
        match = self._resized.with_those_that_modules_take(match)
        # A lazy module that has never run has no values to save.
        excused = names_with_values(self.model, match.state) | {*lazy_names(self.model)}
        match = replace(match, missing=[name for name in match.missing if name not in excused])
        if (strict and (match.missing or match.wrong_shape)) or (source.exact and match.unexpected):
            raise InputError(
                f"{source.path} holds another model than the config describes.\n{match.table()}\n"
                "Use the config of that run or, to train on from the weights that fit, start a new "
                "run with MODEL.WEIGHTS."
            )
        state = match.state
        left_out = {key: state.pop(key) for key in list(state) if isinstance(state[key], LeftOut)}
        if left_out and (differing := self._frozen.differing(left_out)):
            raise InputError(
                f"{source.path} was saved with SOLVER.SAVE_FROZEN False, and the model has other "
                f"values for the frozen weights that it leaves out: {first_few(differing)}. Resume "
                "with the pretrained weights, MODEL.WEIGHTS and SEED that its run started with, or "
                "use a whole checkpoint such as model_final.pth."
            )
        for key in [key for key in state if not isinstance(state[key], torch.Tensor)]:
            state[key] = from_plain(state[key], source.trusted)
        warn_if_untied(self.model, state)
        self._strategy.load_model_state(self.model, state)
        shown = redact_urls(source.path)  # the user's own log handlers get this record too
        logger.info("Loaded %d of %d weights from %s", len(state), len(shapes), shown)
        if left_out:
            logger.info("The %d frozen weights that it leaves out are the model's.", len(left_out))
        if table := match.table():
            logger.warning("These did not load:\n%s", table)


_BUILT_IN_SAVE, _BUILT_IN_LOAD = DetectionCheckpointer.save, DetectionCheckpointer._load_file


def save_with(checkpointer: Checkpointer, name: str, options: SaveOptions, **extras: Any) -> None:
    """Save with any checkpointer, using as many of `options` as it supports."""
    is_ours = isinstance(checkpointer, DetectionCheckpointer)
    if is_ours and getattr(checkpointer.save, "__func__", None) is _BUILT_IN_SAVE:
        checkpointer.save_with_options(name, options, **extras)
    elif is_ours:
        # An override of `save` must run, and may use the file as soon as it has called `super()`.
        with checkpointer.saving(replace(options, background=False)):
            checkpointer.save(name, **extras)
    else:
        writes = checkpointer.save_dir and checkpointer.save_to_disk
        latest = checkpointer.get_checkpoint_file() if writes and not options.latest else ""
        checkpointer.save(name, **extras)
        if latest:
            checkpointer.tag_last_checkpoint(os.path.basename(latest))
        if writes and options.on_written:
            options.on_written()


def _can_load_first(owner: object, state: Any) -> bool:
    """An optimizer that got more groups in training has to wait for the trainer to add them."""
    return isinstance(owner, Optimizer) and len(owner.param_groups) == len(saved_groups(state))


def _without_weights(owner: object, state: Any) -> Any:
    """A module copies loaded weights to their devices itself, but not its extra state."""
    if isinstance(owner, nn.Module) and isinstance(state, Mapping):
        return {key: value for key, value in state.items() if str(key).endswith("_extra_state")}
    return state
