"""The `Run` of a replay. It is in a temporary folder, so no hook can change the original."""

import atexit
import logging
import os
import re
import shutil
import tempfile
from typing import Any

from torch.optim.optimizer import register_optimizer_step_pre_hook

from engine import comm
from engine.checkpoint.sources import POINTER, Source
from engine.config import CfgNode, differences
from engine.config.differences import ABSENT
from engine.config.node import thawed
from engine.run import Run
from engine.run.config_files import OwnConfig
from engine.utils import InputError, PathManager, read_text
from engine.utils.current_run import current_run, register_run
from engine.utils.explaining import is_explaining, iteration_to_explain
from engine.utils.file_io import write_text
from engine.utils.urls import redact_urls

from ..split_requests import REQUESTS_FILE
from .explanation import build_explanation, publish
from .original import past_the_end, read_original
from .replay import Findings, Replay, own_step_error


class ReplayRun(Run):
    """Creating it points `cfg` and `args` at the folder, so the script resumes there as usual."""

    def __init__(self, cfg: CfgNode, args: Any, own_config: OwnConfig | None) -> None:
        self._iteration, self._folder = iteration_to_explain(), cfg.OUTPUT_DIR
        if getattr(args, "eval_only", False):
            raise InputError("--explain replays training, so it cannot go with --eval-only.")
        reads = comm.is_main_process()
        original: Any = read_original(self._folder, self._iteration) if reads else None
        self._original = original = comm.broadcast(original)
        run = Run(self._folder)
        run.own_config = own_config
        self._saved_config, self._job_cfg = run.saved_config(), cfg
        self._replay: Replay | None = None
        super().__init__(_temporary_folder(original.checkpoint))
        register_run(self.path, self)

        # The run's first launch may have moved its initial weights away, with the run before it.
        weights = self._saved_config.get("MODEL", {}).get("WEIGHTS", "")
        with thawed(cfg):
            cfg.OUTPUT_DIR = self.path
            if re.search(r"/earlier_run_\d+/", weights):
                cfg.MODEL.WEIGHTS = weights
        if hasattr(args, "resume"):
            args.resume = bool(original.checkpoint)
        register_optimizer_step_pre_hook(self._refuse_own_loop)

    def saved_config(self) -> dict[str, Any]:
        return self._saved_config

    def start(self, resumed_at: int | None) -> None:
        """Also copy the sizes that the run was restarted with, after it ran out of memory."""
        super().start(resumed_at)
        requests = os.path.join(self._folder, REQUESTS_FILE)
        if comm.get_local_rank() == 0 and PathManager.isfile(requests):
            write_text(os.path.join(self.path, REQUESTS_FILE), read_text(requests))

    def on_train(self, trainer: Any) -> None:
        if not is_explaining():  # this is a later job in the same process, as in a notebook
            return
        if self._iteration >= trainer.max_iter > 0:
            raise past_the_end(self._iteration, trainer.max_iter - 1)
        self._start = trainer.start_iter
        skips = self._job_cfg.RECOVERY.NON_FINITE == "skip"
        objective = self._original.objective
        self._replay = Replay(trainer, self._iteration, objective, skips, self._conclude)

    def _refuse_own_loop(self, *_: object) -> None:
        is_active = is_explaining() and self is current_run()
        if is_active and not (self._replay and self._replay.has_started):
            raise own_step_error()

    def _conclude(self, findings: Findings, loss: float) -> None:
        """Exit, since what a script does after training is meant for a trained model."""
        if comm.is_main_process():
            findings = findings | {"notes": findings.get("notes", []) + self._changes()}
            asked, original_loss = self._iteration, self._original.loss
            explanation = build_explanation(findings, asked, self._start, loss, original_loss)
            publish(explanation, os.path.join(self._folder, f"explain_{asked}.json"))
        comm.synchronize()
        logging.getLogger("engine").setLevel(logging.WARNING)  # the account stays the last output
        raise SystemExit(0)

    def _changes(self) -> list[str]:
        then, now = self._original.world_size, comm.get_world_size()
        note = f"The run had {then} rank{'s' * (then > 1)}, and the replay has {now}."
        notes = [note] if then != now else []
        for key, old, new in differences(self._saved_config, redact_urls(self._job_cfg)):
            if key != "OUTPUT_DIR" and old is not ABSENT:
                notes.append(f"The run had {key} {old}, and the replay has {new}.")
        return notes


def _temporary_folder(checkpoint: str) -> str:
    """Create a run folder, at the same path on every machine, with a link to `checkpoint`."""
    created = tempfile.mkdtemp(prefix="hookline-explain-") if comm.is_main_process() else ""
    folder = comm.broadcast(created)
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.makedirs(folder, mode=0o700, exist_ok=True)
    if comm.get_local_rank() == 0 and (name := os.path.basename(checkpoint)):
        os.symlink(os.path.abspath(Source(checkpoint).local_path()), os.path.join(folder, name))
        write_text(os.path.join(folder, POINTER), name)
    comm.synchronize()
    return folder
