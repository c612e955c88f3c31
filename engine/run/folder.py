"""`Run`, which owns the run folder.

A run goes through three steps:

1. `open` locks the folder, and changes none of an earlier run's files. So a launch that fails on
   bad input leaves them as they were, and weights can be loaded from among them.
2. `start` makes the folder this run's. A new run first moves the earlier run's files to
   `earlier_run_<n>/`. A trainer calls it when training starts. In a script with its own loop it
   happens after `DetectionCheckpointer.resume_or_load`, at the first optimizer step or the first
   write to the folder.
3. The end of `with run:`, or of the process, releases the lock.
"""

import atexit
import itertools
import json
import logging
import os
import re
from datetime import datetime
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from engine import comm
from engine.checkpoint.sources import POINTER, RESUMABLE, read_pointer
from engine.config import CfgNode, read_saved_config
from engine.utils import InputError, PathManager, read_text
from engine.utils.current_run import RunFolder, current_run, register_run, run_in, set_current_run
from engine.utils.file_io import (
    PARTIAL_SUFFIX,
    AppendOnlyFile,
    is_remote,
    is_writable_url,
    list_folder,
    remove,
    report_write_errors,
    write_text,
)
from engine.utils.logger import close_log_files, flush_logs
from engine.utils.restarts import is_restart, job_id

from .lock import FolderLock

logger = logging.getLogger(__name__)

_RUN_FILE = re.compile(
    r"config\.yaml|log\.txt(\.rank\d+)?|(metrics|results|launches|trackers)\.json|inference|wandb"
    rf"|events\.out\.tfevents\..*|model_(\d{{7,}}|final|best)\.pth|{POINTER}"
)


def check_output_dir(path: str) -> None:
    """Raise `InputError` if `path` is a URL that cannot be written to."""
    if is_remote(path) and not is_writable_url(path):
        raise InputError(
            f"OUTPUT_DIR is {path}, where Hookline cannot write. Use a local folder or s3://, or "
            "register a handler for it with engine.utils.PathManager."
        )


class Run:
    """One run in `OUTPUT_DIR`. Every rank has one, and rank 0 writes the shared files.

    Attributes:
        is_decided: it is known whether this run resumes, and the run has not ended.
        starts_on_write: this is a new run that has loaded its weights, but has not started.
        holds_logs: the log files are an earlier run's, so records wait in memory until `start`.
    """

    @classmethod
    def at(cls, path: str) -> "Run":
        """Return the run that was opened in `path`, or else a new one that is not open yet."""
        known = run_in(path)
        return known if isinstance(known, cls) else cls(path)

    def __init__(self, path: str) -> None:
        self.path = path = os.fspath(path)
        check_output_dir(path)
        self.is_decided = self.holds_logs = False
        self._lock = None if is_remote(path) else FolderLock(path)
        self._cfg: CfgNode | None = None  # set from `open` until `start`
        self._expects_resume = self.starts_on_write = False
        self._earlier_files: list[str] = []
        self._earlier_folder = ""
        self._step_hook: RemovableHandle | None = None
        self._outer: RunFolder | None = None

    def should_resume(self, asked: bool) -> bool:
        """Return true if `asked`, or if a job that had started its run here was restarted."""
        restarted = comm.is_main_process() and is_restart()
        if restarted and job_id():
            restarted = json.dumps(job_id()) in self._read("launches.json")
        return comm.broadcast(asked or restarted)

    def saved_config(self) -> dict[str, Any]:
        """Return the folder's `config.yaml` as plain values, or an empty dict if there is none."""
        path, saved = self._file("config.yaml"), {}
        try:
            if comm.is_main_process() and PathManager.isfile(path):
                saved = read_saved_config(path)
        except InputError as error:
            raise InputError(
                f"{path} is damaged, and the run's seed is read from it. Fix it or delete it. "
                f"{error}"
            ) from None
        return comm.broadcast(saved)

    def open(self, cfg: CfgNode, resume: bool) -> None:
        """Lock the folder and list an earlier run's files. All ranks must call this.

        A second call before `start` only replaces `cfg` and `resume`.
        """
        found = self._earlier_files, self._earlier_folder
        if comm.is_main_process() and self._cfg is None:
            found = self._lock_and_list(cfg)
        self._earlier_files, self._earlier_folder = comm.broadcast(found)
        self._cfg, self._expects_resume, self.starts_on_write = cfg, resume, False
        self.is_decided, self.holds_logs = False, bool(self._earlier_files)
        register_run(self.path, self)
        if resume and (name := self._weights_in_folder(cfg)):
            # The run's first launch moved its initial weights away, with the run before it.
            moved_to = self.saved_config().get("MODEL", {}).get("WEIGHTS", "")
            if re.search(rf"/earlier_run_\d+/{re.escape(name)}($|\?)", moved_to):
                _set_weights(cfg, moved_to)

    def on_load(self, resume: bool, resumed_at: int | None) -> None:
        """Record the outcome of `resume_or_load`. It never moves a file."""
        if self._cfg is None:  # it has started
            return
        if resumed_at is not None:
            self.starts_on_write = False
            self.start(resumed_at)
        # While a job resumes, a call without `resume` loads another model, such as a teacher.
        elif resume or not self._expects_resume:
            self.is_decided, self.starts_on_write, self._expects_resume = True, True, False
            if self is current_run() and not self._step_hook:
                self._step_hook = register_optimizer_step_pre_hook(self._on_optimizer_step)

    def _on_optimizer_step(self, *_: object) -> None:
        self._step_hook = None  # it cannot be removed while torch iterates over the hooks
        if self.starts_on_write:
            self.start(None)

    def start(self, resumed_at: int | None) -> None:
        """Make the folder this run's, unless that has happened. It starts no collective.

        Args:
            resumed_at: the first iteration of a resumed run, or None for a new run.
        """
        # While a job resumes, a trainer that starts from scratch is doing some other work.
        if self._cfg is None or (resumed_at is None and self._expects_resume):
            return
        cfg, self._cfg, self.is_decided = self._cfg, None, True
        if self._step_hook:
            self._step_hook.remove()
            self._step_hook = None
        if self.starts_on_write:
            resumed_at, self.starts_on_write = None, False
        if resumed_at is None and self._earlier_files:
            cfg = self._move_earlier_run(cfg)
        if comm.is_main_process():
            for name in list_folder(self.path):
                if name[0] == "." and name.endswith(PARTIAL_SUFFIX):
                    remove(self._file(name))
            self._write_config(cfg)
            self._record_launch(resumed_at)
        self.holds_logs = False
        flush_logs()

    def __enter__(self) -> None:
        self._outer = current_run()
        set_current_run(self)

    def __exit__(self, *_: object) -> None:
        set_current_run(self._outer)
        self.is_decided = False
        if self._lock:
            self._lock.release()

    def _lock_and_list(self, cfg: CfgNode) -> tuple[list[str], str]:
        """Return the files of an earlier run, and the subfolder that they would move to."""
        if self._lock:
            self._lock.acquire()
            atexit.register(self._lock.release)
        names, latest = list_folder(self.path), read_pointer(self.path)
        # Downloaded weights may be named like a checkpoint, but only a run leaves a pointer.
        earlier = [
            name
            for name in names
            if _RUN_FILE.fullmatch(name)
            or (POINTER in names and (name == latest or RESUMABLE.fullmatch(name)))
        ]
        if not earlier:
            self._write_config(cfg)
        subfolders = (self._file(f"earlier_run_{number}") for number in itertools.count(1))
        return earlier, next(each for each in subfolders if not PathManager.exists(each))

    def _move_earlier_run(self, cfg: CfgNode) -> CfgNode:
        """Move the earlier run's files, and return the config to save."""
        close_log_files()
        # Each rank moves its own log, which may be on another disk.
        logs = [f"log.txt.rank{rank}" for rank in range(comm.get_world_size())]
        names = [logs[comm.get_rank()]]
        if comm.is_main_process():
            names = [name for name in self._earlier_files if name not in logs]
            hint = " --resume would have continued it." if POINTER in names else ""
            logger.warning("Moved an earlier run's files to %s.%s", self._earlier_folder, hint)
        for name in names:
            if PathManager.exists(self._file(name)):
                PathManager.mkdirs(self._earlier_folder)
                PathManager.mv(self._file(name), os.path.join(self._earlier_folder, name))
        if self._weights_in_folder(cfg) in self._earlier_files:  # config.yaml must rerun the job
            cfg = cfg.clone()
            name = os.path.basename(cfg.MODEL.WEIGHTS)
            _set_weights(cfg, os.path.join(self._earlier_folder, name))
        return cfg

    def _weights_in_folder(self, cfg: CfgNode) -> str:
        """Return the file name of `MODEL.WEIGHTS` if the file is in this folder."""
        folder, name = os.path.split(cfg.MODEL.WEIGHTS.partition("?")[0])
        return name if os.path.realpath(folder) == os.path.realpath(self.path) else ""

    def _write_config(self, cfg: CfgNode) -> None:
        with report_write_errors(self._file("config.yaml")):
            write_text(self._file("config.yaml"), cfg.dump())

    def _record_launch(self, resumed_at: int | None) -> None:
        record = {
            "iteration": resumed_at or 0,
            "resumed": resumed_at is not None,
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "world_size": comm.get_world_size(),
            "job": job_id(),
        }
        launches = AppendOnlyFile(self._file("launches.json"))
        with report_write_errors(launches.path):
            launches.write(json.dumps(record) + "\n")
            launches.close()

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _read(self, name: str) -> str:
        return read_text(self._file(name)) if PathManager.isfile(self._file(name)) else ""


def _set_weights(cfg: CfgNode, weights: str) -> None:
    frozen = cfg.is_frozen()
    cfg.defrost()
    cfg.MODEL.WEIGHTS = weights
    if frozen:
        cfg.freeze()
