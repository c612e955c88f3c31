"""Hookline's checkpointer, which leaves the weight files of others to Detectron2's."""

import weakref
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer as TheirCheckpointer
from detectron2.utils.file_io import PathManager

from engine import TrainerBase, comm
from engine import checkpoint as ours
from engine.hooks import before_eval_only

from .hooks import configured_hooks
from .job import job

_TRAINER, _STREAMS = "hookline_trainer", "hookline_loaders"


class DetectionCheckpointer(ours.DetectionCheckpointer, TheirCheckpointer):
    """Also saves the script's trainer and loaders, which an exact resume needs."""

    def __init__(self, model: Any, save_dir: Any = "", **options: Any) -> None:
        save_frozen = job.settings.apply("SOLVER.SAVE_FROZEN").SOLVER.SAVE_FROZEN
        super().__init__(model, save_dir or "", **{"save_frozen": save_frozen} | options)
        self.path_manager = PathManager  # it knows detectron2://
        self._add_progress()
        job.checkpointers.add(self)

    def _add_progress(self) -> None:
        owners = self.checkpointables
        for key, owner in owners.items():
            if isinstance(owner, TrainerBase) and (outer := job.outermost(owner)) != owner:
                owners[key] = weakref.proxy(outer)
        if not any(isinstance(owner, TrainerBase) for owner in owners.values()):
            for trainer in job.trainers:
                if any(owner is getattr(trainer, "optimizer", None) for owner in owners.values()):
                    owners[_TRAINER] = weakref.proxy(job.outermost(trainer))
        if owners:
            owners[_STREAMS] = job.streams

    def resume_or_load(self, path: str, *, resume: bool = True) -> dict[str, Any]:
        self._add_progress()
        if not (self.save_dir and (resume or self.checkpointables)):  # one rank may do this alone
            return self.load(path, checkpointables=[])
        return super().resume_or_load(path, resume=resume)

    def load_for_run(self, path: str, resumes: bool) -> dict[str, Any]:
        kind, base = type(self), DetectionCheckpointer
        if (kind.load, kind.get_checkpoint_file) == (base.load, base.get_checkpoint_file):
            return super().load_for_run(path, resumes)
        if resumes:
            return self.load(self.get_checkpoint_file())
        return self.load(path, checkpointables=[])

    def restore(self, source: Any, content: dict[str, Any], names: Any, **options: Any) -> Any:
        owners = self.checkpointables
        if names is None and "trainer" in owners and not comm.is_main_process():
            # A script may give rank 0 alone a checkpointer with the optimizer, and no trainer.
            content = content | ({"trainer": content[_TRAINER]} if _TRAINER in content else {})
            if "optimizer" in content and hasattr(owners["trainer"], "optimizer"):
                owners.setdefault("optimizer", owners["trainer"].optimizer)
        extras = super().restore(source, content, names, **options)
        if names is None and _STREAMS in owners:
            job.streams.resume_at(content.get("iteration", -1) + 1)
        if job.evaluates_only:
            state = content.get("trainer", content.get(_TRAINER))
            before_eval_only(configured_hooks(self.model, self), self.model, state, source.trusted)
        return extras

    def _load_file(self, f: str) -> dict[str, Any]:
        if f.endswith((".pkl", ".pyth")):
            return TheirCheckpointer._load_file(self, f)
        return super()._load_file(f)

    def _load_model(self, checkpoint: Any) -> Any:
        if "format_version" in checkpoint and not checkpoint.get("matching_heuristics"):
            return super()._load_model(checkpoint)
        return TheirCheckpointer._load_model(self, checkpoint)


class PeriodicCheckpointer(ours.PeriodicCheckpointer):
    """Applies `SOLVER.MAX_TO_KEEP`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        limit = job.settings.apply("SOLVER.MAX_TO_KEEP").SOLVER.MAX_TO_KEEP
        self.max_to_keep = limit or self.max_to_keep
