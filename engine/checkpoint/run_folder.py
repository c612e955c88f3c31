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
from engine.launcher import is_restart
from engine.utils import PathManager, read_text
from engine.utils.file_io import PARTIAL_SUFFIX, is_remote, list_folder, remove, write_text
from engine.utils.growing_file import GrowingFile
from engine.utils.logger import log_files

from .folder_lock import FolderLock
from .recovery import POINTER

logger = logging.getLogger(__name__)

_RUN_FILE = re.compile(
    r"config\.yaml|log\.txt(\.rank\d+)?|(metrics|results|launches|trackers)\.json|inference|wandb"
    rf"|events\.out\.tfevents\..*|model_(\d{{7,}}|final|best)\.pth|{POINTER}"
)
# Its presence says that the files beside it are not yet those of the job that was last launched.
_NEW_RUN_MARK = ".new_run"


class RunFolder:
    """`OUTPUT_DIR`. Every rank makes each call, and rank 0 does the work.

    Nothing of an earlier run is touched between `claim` and `begin`, so a launch that fails on
    bad input leaves the folder as it was.
    """

    _known: ClassVar[dict[str, "RunFolder"]] = {}

    @classmethod
    def at(cls, path: str) -> "RunFolder":
        """This process's one object for the folder at `path`."""
        path = os.fspath(path)
        key = path.rstrip("/") if is_remote(path) else os.path.realpath(path)
        return cls._known.setdefault(key, cls(path))

    def __init__(self, path: str) -> None:
        self.path = path
        self._awaiting: CfgNode | None = None  # the config of a run that has yet to begin
        self.meant_to_resume = False
        self.in_use = False  # from `begin` until `release`
        self._lock = None if is_remote(path) else FolderLock(path)
        self._was_empty = False

    def should_resume(self, asked: bool) -> bool:
        """`asked`, or whether this is the restart of a job that had begun here."""
        restarted = is_restart() and not PathManager.exists(self._file(_NEW_RUN_MARK))
        return comm.broadcast(asked or restarted)

    def saved_config(self) -> dict[str, Any]:
        """The run's `config.yaml`, as plain values; empty if there is none."""
        saved = None
        if comm.is_main_process() and PathManager.isfile(self._file("config.yaml")):
            saved = yaml.safe_load(read_text(self._file("config.yaml")))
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
                write_text(self._file("config.yaml"), cfg.dump())
            elif not resume:
                write_text(self._file(_NEW_RUN_MARK), "")
        self._was_empty = comm.broadcast(self._was_empty)
        self._awaiting, self.meant_to_resume = cfg, resume

    def hold_logs(self) -> None:
        """Keep the logs in memory until `begin`, if the folder may hold another run."""
        for log in log_files():
            log.held = not self._was_empty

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
                if name == _NEW_RUN_MARK or (name[0] == "." and name.endswith(PARTIAL_SUFFIX)):
                    remove(self._file(name))
            write_text(self._file("config.yaml"), cfg.dump())
            self._record_launch(resumed_at)
        for log in log_files():
            log.resume()
        self.in_use = True

    def release(self) -> None:
        """Let another job have the folder."""
        self.in_use = False
        if self._lock:
            self._lock.release()

    def _file(self, *names: str) -> str:
        return os.path.join(self.path, *names)

    def _run_files(self) -> list[str]:
        return [name for name in list_folder(self.path) if _RUN_FILE.fullmatch(name)]

    def _set_earlier_run_aside(self, cfg: CfgNode) -> CfgNode:
        for log in log_files():
            log.close()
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
        folder, weights = os.path.split(cfg.MODEL.WEIGHTS)
        if weights.partition("?")[0] in moved and RunFolder.at(folder or ".") is self:
            cfg = cfg.clone()
            cfg.defrost()
            cfg.MODEL.WEIGHTS = self._file(target, weights)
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
        }
        launches = GrowingFile(self._file("launches.json"))
        launches.write(json.dumps(record) + "\n")
        launches.close()
