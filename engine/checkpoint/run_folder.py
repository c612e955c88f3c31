"""A run's folder: claiming it, and keeping an earlier run's files apart from a new one's."""

import atexit
import itertools
import json
import logging
import os
import re
from datetime import datetime
from typing import Any, ClassVar

import yaml

from engine import comm
from engine.config import CfgNode
from engine.launcher.identity import is_restart, job_id
from engine.utils import InputError, PathManager, read_text
from engine.utils.file_io import (
    PARTIAL_SUFFIX,
    is_remote,
    is_writable_url,
    list_folder,
    remove,
    write_text,
    writing,
)
from engine.utils.growing_file import GrowingFile
from engine.utils.logger import hold_logs, release_logs

from .folder_lock import FolderLock
from .recovery import POINTER, RESUMABLE, read_pointer

logger = logging.getLogger(__name__)

_RUN_FILE = re.compile(
    r"config\.yaml|log\.txt(\.rank\d+)?|(metrics|results|launches|trackers)\.json|inference|wandb"
    rf"|events\.out\.tfevents\..*|model_(\d{{7,}}|final|best)\.pth|{POINTER}"
)


class RunFolder:
    """`OUTPUT_DIR`. Every rank makes each call, and rank 0 does the work.

    Nothing of an earlier run is touched between `claim` and `begin`, so a launch that fails on
    bad input leaves the folder as it was.
    """

    _known: ClassVar[dict[str, "RunFolder"]] = {}
    _last_claimed: ClassVar[str] = ""

    @classmethod
    def at(cls, path: str) -> "RunFolder":
        """This process's one object for the folder at `path`."""
        path = os.fspath(path)
        if is_remote(path) and not is_writable_url(path):
            raise InputError(
                f"OUTPUT_DIR is {path}, where Hookline cannot write. Use a local folder or s3://, "
                "or register a handler for it with engine.utils.PathManager."
            )
        return cls._known.setdefault(_identity(path), cls(path))

    def __init__(self, path: str) -> None:
        self.path = path
        self._awaiting: CfgNode | None = None  # the config of a run that has yet to begin
        self.meant_to_resume = False
        self.in_use = False  # from `begin` until `release`
        self._lock = None if is_remote(path) else FolderLock(path)
        self._was_empty = False

    def should_resume(self, asked: bool) -> bool:
        """`asked`, or whether this is the restart of a job that had begun its run here."""
        restarted = comm.is_main_process() and is_restart() and self._began_here()
        return comm.broadcast(asked or restarted)

    def saved_config(self) -> dict[str, Any]:
        """The run's `config.yaml`, as plain values; empty if there is none."""
        try:
            saved = yaml.safe_load(self._read("config.yaml")) if comm.is_main_process() else None
        except yaml.YAMLError as error:
            raise InputError(
                f"{self._file('config.yaml')} is damaged, and the run's seed is read from it. Mend "
                f"it or delete it.\n{error}"
            ) from None
        return comm.broadcast(saved if isinstance(saved, dict) else {})

    def claim(self, cfg: CfgNode, resume: bool) -> None:
        """Lock the folder for a run of `cfg`. A second claim only updates the first."""
        self.in_use = False
        if comm.is_main_process() and self._awaiting is None:
            if self._lock:
                self._lock.acquire()
                atexit.register(self._lock.release)
            self._was_empty = not self._run_files()
            if self._was_empty:
                self._write_config(cfg)
        self._was_empty = comm.broadcast(self._was_empty)
        self._awaiting, self.meant_to_resume = cfg, resume
        if resume and self._own_file(cfg.MODEL.WEIGHTS):
            # The run's first launch moved its starting weights away with the run before it.
            moved_to = self.saved_config().get("MODEL", {}).get("WEIGHTS", "")
            if re.search(
                rf"/earlier_run_\d+/{re.escape(os.path.basename(cfg.MODEL.WEIGHTS))}$", moved_to
            ):
                _set_weights(cfg, moved_to)

    def await_training(self) -> None:
        """Let any trainer `begin` here. Until then, keep the logs out of another run's files."""
        RunFolder._last_claimed = self.path
        if not self._was_empty:
            hold_logs(self.path)

    def begin(self, resumed_at: int | None) -> None:
        """Make the claimed folder this run's. A run that is not resumed moves an earlier one away.

        Args:
            resumed_at: the first iteration of a resumed run; None for a new one.
        """
        cfg, self._awaiting = self._awaiting, None
        if cfg is None:
            return
        if resumed_at is None and not self._was_empty:
            cfg = self._set_earlier_run_aside(cfg)
        if comm.is_main_process():
            for name in list_folder(self.path):
                if name[0] == "." and name.endswith(PARTIAL_SUFFIX):
                    remove(self._file(name))
            self._write_config(cfg)
            self._record_launch(resumed_at)
        release_logs()
        self.in_use = True

    @classmethod
    def begin_claimed(cls, resumed_at: int | None) -> None:
        """Training starts, so `begin` in the folder that a script has only claimed so far."""
        folder = cls._known.get(_identity(cls._last_claimed)) if cls._last_claimed else None
        # While a job resumes, a trainer that does not is about some other work.
        if folder and (resumed_at is not None or not folder.meant_to_resume):
            folder.begin(resumed_at)

    def release(self) -> None:
        """Let another job have the folder."""
        self.in_use = False
        if self._lock:
            self._lock.release()

    def _file(self, *names: str) -> str:
        return os.path.join(self.path, *names)

    def _read(self, name: str) -> str:
        return read_text(self._file(name)) if PathManager.isfile(self._file(name)) else ""

    def _began_here(self) -> bool:
        return not job_id() or json.dumps(job_id()) in self._read("launches.json")

    def _write_config(self, cfg: CfgNode) -> None:
        with writing(self._file("config.yaml")):
            write_text(self._file("config.yaml"), cfg.dump())

    def _own_file(self, weights: str) -> str:
        """The name of the file that `MODEL.WEIGHTS` means, if that lies in this folder."""
        folder, name = os.path.split(weights.partition("?")[0])
        return name if name and _identity(folder or ".") == _identity(self.path) else ""

    def _run_files(self) -> list[str]:
        names, pointed = list_folder(self.path), read_pointer(self.path, PathManager)
        # Downloaded weights may be named like a checkpoint; only a run leaves a pointer.
        return [
            name
            for name in names
            if _RUN_FILE.fullmatch(name)
            or (POINTER in names and (name == pointed or RESUMABLE.fullmatch(name)))
        ]

    def _set_earlier_run_aside(self, cfg: CfgNode) -> CfgNode:
        hold_logs(self.path)
        target, moved = "", []
        if comm.is_main_process():
            names = (f"earlier_run_{number}" for number in itertools.count(1))
            target = next(name for name in names if not PathManager.exists(self._file(name)))
            moved = self._move(self._run_files(), target)
            hint = " --resume would have continued it." if POINTER in moved else ""
            logger.warning("Moved an earlier run's files to %s.%s", self._file(target), hint)
        target = comm.broadcast(target)
        own_log = f"log.txt.rank{comm.get_rank()}"  # it is still there if it is on another disk
        self._move([own_log] if PathManager.exists(self._file(own_log)) else [], target)

        # config.yaml must rerun the job, so it follows the starting weights to their new place.
        if self._own_file(cfg.MODEL.WEIGHTS) in moved:
            cfg = cfg.clone()
            _set_weights(cfg, self._file(target, os.path.basename(cfg.MODEL.WEIGHTS)))
        return cfg

    def _move(self, names: list[str], target: str) -> list[str]:
        for name in names:
            PathManager.mkdirs(self._file(target))
            PathManager.mv(self._file(name), self._file(target, name))
        return names

    def _record_launch(self, resumed_at: int | None) -> None:
        record = {
            "iteration": resumed_at or 0,
            "resumed": resumed_at is not None,
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "world_size": comm.get_world_size(),
            "job": job_id(),
        }
        launches = GrowingFile(self._file("launches.json"))
        with writing(launches.path):
            launches.write(json.dumps(record) + "\n")
            launches.close()


def _identity(folder: str) -> str:
    return folder.rstrip("/") if is_remote(folder) else os.path.realpath(folder)


def _set_weights(cfg: CfgNode, weights: str) -> None:
    frozen = cfg.is_frozen()
    cfg.defrost()
    cfg.MODEL.WEIGHTS = weights
    if frozen:
        cfg.freeze()
