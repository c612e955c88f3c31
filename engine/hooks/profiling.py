"""torch's profiler and memory statistics, as hooks."""

import logging
import os
import tempfile
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from engine import comm
from engine.loop.hook_base import HOOK_REGISTRY, HookBase
from engine.loop.period import Period
from engine.utils import PathManager
from engine.utils.errors import tolerate_errors

logger = logging.getLogger(__name__)


@HOOK_REGISTRY.register()
class TorchProfiler(HookBase):
    """Profiles chosen steps, and writes a trace of each for Perfetto or TensorBoard.

    Args:
        enable_predicate: takes the trainer and returns whether to profile this step. In a
            config, give a list of iterations.
        activities: as for `torch.profiler.profile`.
        save_tensorboard: write `log/profiler-tensorboard-iterN/` in `output_dir`, rather than
            `profiler-trace-iterN.json`.
    """

    def __init__(
        self,
        enable_predicate: Callable[[Any], bool] | Collection[int],
        output_dir: str,
        *,
        activities: Iterable[torch.profiler.ProfilerActivity] | None = None,
        save_tensorboard: bool = True,
    ) -> None:
        self._predicate = enable_predicate
        self._output_dir = output_dir
        self._activities = activities
        self._save_tensorboard = save_tensorboard
        self._profiler: torch.profiler.profile | None = None

    def before_step(self) -> None:
        predicate = self._predicate
        if predicate(self.trainer) if callable(predicate) else self.trainer.iter in predicate:
            self._profiler = torch.profiler.profile(
                activities=self._activities,
                record_shapes=True,
                profile_memory=True,
                with_stack=True,
                with_flops=True,
            )
            self._profiler.start()

    def after_step(self) -> None:
        profiler, self._profiler = self._profiler, None
        if profiler is None:
            return
        profiler.stop()
        path = self._trace_path()
        with tolerate_errors("Cannot write a trace"), tempfile.TemporaryDirectory() as folder:
            PathManager.mkdirs(os.path.dirname(path))
            profiler.export_chrome_trace(trace := os.path.join(folder, "trace.json"))
            PathManager.copy_from_local(trace, path, overwrite=True)
            logger.info("Wrote a trace of this step to %s", path)

    def after_rollback(self) -> None:
        if self._profiler:
            self._profiler.stop()
        self._profiler = None

    def on_exception(self, error: BaseException) -> None:
        self.after_step()

    def _trace_path(self) -> str:
        iteration, rank = self.trainer.iter, comm.get_rank()
        if self._save_tensorboard:
            name = f"log/profiler-tensorboard-iter{iteration}/worker{rank}.pt.trace.json"
        else:
            name = f"profiler-trace-iter{iteration}{f'-rank{rank}' if rank else ''}.json"
        return os.path.join(self._output_dir, name)


@HOOK_REGISTRY.register()
class TorchMemoryStats(HookBase):
    """Logs the CUDA allocator's statistics every `period`, at most `max_runs` times."""

    def __init__(self, period: int | str = 20, max_runs: int = 10) -> None:
        self._period = Period.of(period)
        self._runs_left = max_runs

    def after_step(self) -> None:
        due = self._period.is_due(self.trainer) or self.trainer.is_last_step
        if not (due and self._runs_left and torch.cuda.is_initialized()):
            return
        self._runs_left -= 1
        names = [f"{at}memory_{kind}" for kind in ("reserved", "allocated") for at in ("max_", "")]
        shown = [f"{name}: {getattr(torch.cuda, name)() / 2**20:.0f} MB" for name in names]
        logger.info("iter: %d  %s", self.trainer.iter, "  ".join(shown))
        if not self._runs_left:
            logger.info("\n%s", torch.cuda.memory_summary())
        torch.cuda.reset_peak_memory_stats()
