"""`Run`, which owns the run folder.

A run goes through three steps:

1. `open` locks the folder, and changes none of an earlier run's files. So a launch that fails on
   bad input leaves them as they were, and weights can be loaded from among them.
2. `start` makes the folder this run's. A new run first moves the earlier run's files to
   `earlier_run_<n>/`. A trainer calls it when training starts. In a script with its own loop it
   happens after `DetectionCheckpointer.resume_or_load`, at the first optimizer step or the first
   write to the folder.
3. The end of `with run:` or of the process releases the lock, and so does `close` between jobs.
"""

import atexit
import functools
import itertools
import json
import logging
import os
import re
import shlex
from datetime import datetime
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from engine import comm
from engine.checkpoint.sources import (
    POINTER,
    RESUMABLE,
    has_checkpoint,
    read_pointer,
    refuse_checkpoint_elsewhere,
)
from engine.config import CfgNode, flatten, read_saved_config
from engine.config.node import thawed
from engine.utils import InputError, PathManager, read_text
from engine.utils.current_run import RunFolder, current_run, register_run, run_in, set_current_run
from engine.utils.explaining import refuse_other_folder
from engine.utils.file_io import (
    PARTIAL_SUFFIX,
    is_remote,
    is_writable_url,
    list_folder,
    remove,
    report_write_errors,
    write_text,
)
from engine.utils.logger import discard_held_logs, flush_logs
from engine.utils.output_file import OutputFile, close_output_files
from engine.utils.restarts import is_restart, job_id
from engine.utils.urls import REDACTED, is_redacted

from .config_files import BESIDE_OWN_CONFIG, OwnConfig, config_files
from .lock import FolderLock

logger = logging.getLogger(__name__)

_LAUNCHES = "launches.json"
_EARLIER_RUNS_SHOWN = 3
_RUN_FILE = re.compile(
    r"(config|hookline)\.yaml|log\.txt(\.rank\d+)?"
    r"|(metrics|results|launches|trackers|incidents|out_of_memory|explain_\d+)\.json"
    rf"|inference|wandb|events\.out\.tfevents\..*|model_(\d{{7,}}|initial|final|best)\.pth|{POINTER}"
)


def check_output_dir(path: str) -> None:
    """Raise `InputError` if `path` is a URL that cannot be written to."""
    if is_remote(path) and not is_writable_url(path):
        raise InputError(
            f"OUTPUT_DIR is {path}, where Hookline cannot write. Use a local folder or s3://, or "
            "register a handler for it with engine.utils.PathManager."
        )


def _refuse_redacted_urls(cfg: CfgNode) -> None:
    for key, value in flatten(cfg).items():
        if is_redacted(str(value)):
            raise InputError(
                f"{key} is {value}. A saved config has {REDACTED} in place of a URL's password or "
                f"signature, so a new run needs the whole URL. Give {key} again."
            )


class Run:
    """One run in `OUTPUT_DIR`. Every rank has one, and rank 0 writes the shared files.

    Attributes:
        is_decided: it is known whether this run resumes, and the run has not ended.
        starts_on_write: this is a new run that has loaded its weights, but has not started.
        holds_logs: the log files are an earlier run's, so records wait in memory until `start`.
        own_config: as for `default_setup`.
        command: the words that started the job, if they are known.
        has_explain_flag: that command takes `--explain`.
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
        self.own_config: OwnConfig | None = None
        self.command: list[str] = []
        self.has_explain_flag = False
        self._lock = None if is_remote(path) else FolderLock(path)
        self._cfg: CfgNode | None = None  # set from `open` until `start`
        self._expects_resume = self.starts_on_write = False
        self._earlier_files: list[str] = []
        self._earlier_folder = ""
        self._records: dict[str, str] = {}  # on rank 0, from `start` until the run ends
        self._step_hook: RemovableHandle | None = None
        self._outer: RunFolder | None = None
        self._is_training = False

    def should_resume(self, asked: bool) -> bool:
        """Return true if `asked`, or if a job that had started its run here was restarted.

        All ranks must call this. Raises `InputError` if only another machine's disk has the run.
        """
        reads = comm.is_main_process() or not is_remote(self.path)
        restarted = reads and is_restart()
        if restarted and job_id():
            restarted = json.dumps(job_id()) in self._read(_LAUNCHES, errors="replace")
        resumes = comm.broadcast(asked or restarted)
        saved = reads and (resumes or restarted) and has_checkpoint(self.path)
        if not comm.broadcast(saved):
            refuse_checkpoint_elsewhere(self.path, saved)
        return resumes

    def saved_config(self) -> dict[str, Any]:
        """Return the folder's config as plain values, or an empty dict if there is none."""
        path, saved = self._file(BESIDE_OWN_CONFIG if self.own_config else "config.yaml"), {}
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
        refuse_other_folder(self.path)
        self._records = {}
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
            _refuse_redacted_urls(self._cfg)
            self.is_decided, self.starts_on_write, self._expects_resume = True, True, False
            if self is current_run() and not self._step_hook:
                self._step_hook = register_optimizer_step_pre_hook(self._on_optimizer_step)

    def watches(self, path: str) -> bool:
        """Return whether `on_write` may act on `path`. It is cheaper than resolving the path."""
        return self.starts_on_write or os.path.basename(path) == POINTER

    def on_write(self, path: str) -> None:
        """Prepare for a write to `path`, which is in the folder."""
        # A script that is not written for Hookline may only be scoring the earlier run.
        if self.starts_on_write and (self.own_config is None or path.endswith(".pth")):
            self.start(None)
        elif os.path.basename(path) == POINTER:
            self._secure_records()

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
            self._write_records(cfg, resumed_at)
            self._log_earlier_runs()
        self.holds_logs = False
        flush_logs()

    def on_train(self, trainer: Any) -> None:
        """Called once a trainer is ready for its first step. `--explain` follows it from there."""

    def __enter__(self) -> None:
        self._outer, self._is_training = current_run(), True
        set_current_run(self)

    def __exit__(self, *_: object) -> None:
        set_current_run(self._outer)
        self.is_decided, self._records, self._is_training = False, {}, False
        close_output_files()
        if self._lock:
            self._lock.release()

    def close(self) -> bool:
        """Give up the folder, unless a trainer is in `with run:`. Returns whether it did."""
        if self._is_training:
            return False
        self.starts_on_write = False
        if self.holds_logs:  # they must not reach the files of the earlier run
            discard_held_logs()
        if self._lock:
            self._lock.release()
        return True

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
            self._write_config(config_files(cfg, self.own_config))
        subfolders = (self._file(f"earlier_run_{number}") for number in itertools.count(1))
        return earlier, next(each for each in subfolders if not PathManager.exists(each))

    def _move_earlier_run(self, cfg: CfgNode) -> CfgNode:
        """Move the earlier run's files, and return the config to save."""
        close_output_files()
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

    def _log_earlier_runs(self) -> None:
        """Say how to continue them, in case the launch that moved them only lacked `--resume`."""
        matches = [re.fullmatch(r"earlier_run_(\d+)", name) for name in list_folder(self.path)]
        newest_first = sorted(filter(None, matches), key=lambda match: -int(match[1]))
        resumable = filter(has_checkpoint, (self._file(match[0]) for match in newest_first))
        for folder in itertools.islice(resumable, _EARLIER_RUNS_SHOWN):
            latest = read_pointer(folder) or "a checkpoint"
            logger.warning(
                f"A launch without --resume moved a run that had saved {latest}. To continue that "
                "run instead, stop this job and end that run's command with: "
                f"--resume OUTPUT_DIR {shlex.quote(folder)}"
            )

    def _write_config(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            with report_write_errors(self._file(name)):
                write_text(self._file(name), text)

    def _write_records(self, cfg: CfgNode, resumed_at: int | None) -> None:
        """Write `config.yaml`, and add this launch to `launches.json`."""
        files = config_files(cfg, self.own_config)
        if resumed_at is None:
            self._write_config(files)
        else:  # the folder already has the seed, so the run can do without the new files
            for name, text in files.items():
                OutputFile.at(self._file(name)).edit(functools.partial(_instead, text))
        launch = {
            "iteration": resumed_at or 0,
            "resumed": resumed_at is not None,
            "time": datetime.now().astimezone().isoformat(timespec="seconds"),
            "world_size": comm.get_world_size(),
            "job": job_id(),
        }
        self._records = files | {_LAUNCHES: json.dumps(launch) + "\n"}
        OutputFile.at(self._file(_LAUNCHES)).append(self._records[_LAUNCHES])
        self._secure_records()

    def _secure_records(self) -> None:
        """A restart needs these files, which a full disk may have delayed or a user deleted."""
        for name, text in self._records.items():
            file = OutputFile.at(self._file(name))
            file.flush()
            if not is_remote(self.path) and not os.path.exists(file.path):
                file.edit(functools.partial(_or_else, text))

    def _file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _read(self, name: str, errors: str = "strict") -> str:
        path = self._file(name)
        return read_text(path, errors=errors) if PathManager.isfile(path) else ""


def _instead(new: str, _old: str) -> str:
    return new


def _or_else(default: str, text: str) -> str:
    return text or default


def _set_weights(cfg: CfgNode, weights: str) -> None:
    with thawed(cfg):
        cfg.MODEL.WEIGHTS = weights
