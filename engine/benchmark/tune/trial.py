"""A job with one candidate's settings, which trains only when the search gives it a turn."""

import itertools
import math
import time
from typing import Any, NamedTuple

import torch

from engine import comm
from engine.benchmark.timing import clock
from engine.benchmark.trainer import BenchmarkTrainer, Measurement, temporary_run
from engine.config import CfgNode
from engine.data.build import use_model_collate
from engine.evaluation import inference_context
from engine.launcher.placement import Placement
from engine.utils import seed_all_rng
from engine.utils.devices import device_of

from .isolation import Channel, Failure, IsolatedJob
from .peaks import batch_size_of
from .time_limit import TimeLimit
from .updates import CHECKED_STEPS, Update, UpdateRecorder

_TURN_SECONDS = 0.4


class FirstSteps(NamedTuple):
    """What a job knows after its checked steps.

    Attributes:
        seconds: their time, with any compilation.
        samples: those of the first step, on all ranks together, if they can be counted.
        iterations: the length of the config's run.
        workers, threads: those of each rank, even if the config leaves them to be chosen.
    """

    update: Update
    seconds: float
    samples: int | None
    iterations: int
    workers: int
    threads: int


class Turn(NamedTuple):
    """The mean seconds of a turn's steps, those spent on loading, and the CUDA allocator's peak."""

    seconds: float
    data_seconds: float
    cuda_bytes: int


class Trial:
    """Starts `cfg`'s job, and waits until it has made the checked steps. Raises `Failure`.

    Args:
        perturbation: see `UpdateRecorder`. With one, the model also draws other random numbers.

    Attributes:
        launch_seconds: how long that took.
        compile_seconds: what compilation adds to the run.
        turns: the timed ones so far, of which each takes about `turn_seconds`.
        failure: what has ended a turn.
    """

    def __init__(
        self,
        cfg: CfgNode,
        placement: Placement,
        limit: TimeLimit,
        timeout: float = math.inf,
        perturbation: float = 0.0,
    ) -> None:
        began = time.monotonic()
        self._job = IsolatedJob(placement, limit, _main, cfg, perturbation)
        self._limit, self._timeout, self._compiles = limit, timeout, cfg.MODEL.COMPILE.ENABLED
        self.first: FirstSteps = self._job.receive(timeout)
        self.launch_seconds = time.monotonic() - began
        self.compile_seconds = self.turn_seconds = 0.0
        self.turns: list[Turn] = []
        self.failure: Failure | None = None
        self._steps = 1

    @property
    def is_running(self) -> bool:
        return self._job.is_running

    def warm_up(self, steps: int | None = None) -> None:
        """Choose the `steps` of a turn, unless they are given, and take the first turn."""
        # With dropout back, a compiled model is compiled again.
        first = turn = self._job.ask(1, self._timeout)
        for _ in range(2):
            self._steps = steps or max(round(_TURN_SECONDS / turn.seconds), 1)
            began = time.monotonic()
            turn = self._job.ask(self._steps, self._timeout)
            if self._steps == 1:
                break
        self.turn_seconds = time.monotonic() - began
        self.turns.append(turn)
        if self._compiles:
            checked = self.first.seconds - CHECKED_STEPS * turn.seconds
            self.compile_seconds = max(checked, first.seconds - turn.seconds, 0)

    def take_turn(self) -> float:
        """Train for a turn, and return the seconds of a step."""
        self._limit.check()
        # New shapes may be compiled at any time.
        timeout = self._timeout if self._compiles else self._limit.timeout(self.turn_seconds + 1)
        try:
            self.turns.append(self._job.ask(self._steps, timeout, is_short=True))
        except Failure as failure:
            self.failure = failure
            raise
        return self.turns[-1].seconds

    def stop(self) -> None:
        self._job.stop()


def _main(channel: Channel, cfg: CfgNode, perturbation: float) -> None:
    with temporary_run(cfg, channel.folder) as cfg:
        trainer = _TrialTrainer(cfg, perturbation)
        trainer.measure(trainer.serve(channel))


class _TrialTrainer(BenchmarkTrainer):
    def __init__(self, cfg: CfgNode, perturbation: float) -> None:
        super().__init__(cfg)
        self._recorder = UpdateRecorder(perturbation)
        self._needs_new_seed = bool(perturbation)
        self._began: float | None = None
        self._samples: int | None = None
        self.register_hooks([self._recorder])

    def request_stop(self, reason: str = "") -> None:
        """A trial goes on until it is killed, whatever a hook such as early stopping says."""

    def next_batches(self, count: int = 1) -> list[Any]:
        batches = super().next_batches(count)
        if self._began is None:
            self._began, size = clock(), batch_size_of(self.data_loader, batches[0])
            self._samples = size and size * count * self.strategy.mesh.data_size
            if self._needs_new_seed:  # only now, since a user's loader may draw its order
                seed_all_rng((self.cfg.SEED + 2**31 + self.strategy.mesh.data_rank) % 2**63)
        return batches

    def serve(self, channel: Channel) -> Measurement[None]:
        """Report the checked steps, and then train for as many steps as each request says."""
        yield CHECKED_STEPS - 1  # a measurement starts after the first step
        seconds = clock() - (self._began or 0) - self._recorder.seconds
        self._evaluate_a_batch()
        on_cuda = device_of(self.model).type == "cuda"
        workers = getattr(self.data_loader, "num_workers", 0)
        reply: Any = FirstSteps(
            update=self._recorder.update,
            seconds=seconds,
            samples=self._samples,
            iterations=self.cfg.SOLVER.MAX_ITER,
            workers=workers,
            threads=torch.get_num_threads(),
        )
        # Workers load ahead between turns, and a GPU's memory has to be allocated again.
        ahead = workers * self.cfg.DATALOADER.PREFETCH_FACTOR
        untimed = max(*comm.all_gather(math.ceil(ahead / self.accumulate_steps)), on_cuda)
        while True:
            if on_cuda:
                torch.cuda.empty_cache()  # for the job whose turn is next
            channel.reply(reply)
            steps = channel.receive()
            if untimed:
                yield untimed
            seconds = yield from self.time_steps(steps)
            self.storage.losses.share()
            peak = max(comm.all_gather(torch.cuda.max_memory_allocated() if on_cuda else 0))
            reply = Turn(seconds, self.storage.history("data_time").avg(steps), peak)

    def _evaluate_a_batch(self) -> None:
        """Settings under which evaluation fails would end the run there."""
        if not self.cfg.DATASETS.TEST:
            return
        with self.strategy.mesh.as_current():
            loader = self.build_test_loader(self.cfg, self.cfg.DATASETS.TEST[0])
        use_model_collate(loader, self.model)
        with (
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
            inference_context(self.model),
            self.strategy.evaluation(self.model),
        ):
            list(self.strategy.infer(self.model, itertools.islice(loader, 1)))
