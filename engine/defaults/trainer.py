"""`DefaultTrainer`: a `SimpleTrainer` whose parts are built from a config."""

import functools
import logging
import os
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

from torch import nn
from torch.optim import Optimizer

from engine import comm, solver
from engine.checkpoint import DetectionCheckpointer
from engine.checkpoint.classes import classes_of
from engine.config import CfgNode, import_user_modules
from engine.data import DatasetCatalog, build_test_loader, build_train_loader
from engine.data.build import use_model_collate
from engine.data.reuse import reusing_data
from engine.data.summaries import recording_summaries
from engine.evaluation import (
    DatasetEvaluator,
    inference_on_dataset,
    print_csv_format,
    verify_results,
)
from engine.evaluation.results import check_expectations, write_results
from engine.events import WRITER_REGISTRY, EventStorage, EventWriter
from engine.launcher.watchdog import set_timeouts
from engine.modeling.build import build_model, compile_model, model_class
from engine.modeling.modes import preserved_modes
from engine.parallel import Strategy, build_strategy, strategy_of, unwrap_model
from engine.parallel.build import adapt_strategy
from engine.parallel.calling import call_model
from engine.parallel.lazy import initialize_lazy, lazy_names
from engine.protocols import (
    BuildsEvaluator,
    BuildsTestLoader,
    BuildsTrainLoader,
    HasObjectives,
    implements,
)
from engine.recovery import build_recovery
from engine.recovery.bad_samples import first_batch
from engine.run import Run, check_output_dir
from engine.solver.build import complete_optimizer, parts_of, steps_per_epoch
from engine.train_loop import HookBase
from engine.utils import InputError, preserved_random_state, to_device
from engine.utils.current_run import announce_write
from engine.utils.devices import device_of
from engine.utils.logger import ensure_logger
from engine.utils.machines import world_sizes

from . import build
from .config_changes import config_state, review_changes
from .data_changes import TrainingData
from .eval_only import load_for_evaluation
from .rank_agreement import check_configs, check_datasets, check_models
from .subclassing import OuterTrainer

logger = logging.getLogger(__name__)


class DefaultTrainer(OuterTrainer):
    """Builds the model, the data, the optimizer, the schedule and the usual hooks from `cfg`.

    ::

        trainer = DefaultTrainer(cfg)
        trainer.resume_or_load(resume=True)
        results = trainer.train()

    Override a `build_*` method to change one part. A model's class may also define
    `build_train_loader`, `build_test_loader` and `build_evaluator`.
    """

    # A subclass may build its own parts without calling `__init__`, and then has no records.
    _config_state: dict[str, Any] | None = None

    @reusing_data
    def __init__(self, cfg: CfgNode) -> None:
        ensure_logger(comm.get_rank())
        import_user_modules(cfg.IMPORTS)
        check_configs(cfg)
        set_timeouts(usual=cfg.WATCHDOG.TIMEOUT, scoring=cfg.WATCHDOG.SCORING_TIMEOUT)
        scaled_to = cfg.SOLVER.SCALE_TO_WORLD_SIZE or max(world_sizes())
        self._given_cfg = cfg
        self._config_state = config_state(cfg, scaled_to if cfg.SOLVER.REFERENCE_WORLD_SIZE else 0)
        cfg = self.auto_scale_workers(cfg, scaled_to)

        with recording_summaries() as loaded:
            model = self.prepare_model(cfg, training=True)
            loader = self.build_loader_for(cfg, model)
        check_datasets("DATASETS.TRAIN", cfg.DATASETS.TRAIN, loaded)
        # A model that names its classes may match those of the data to them by name.
        names = () if classes_of(unwrap_model(model)) else cfg.DATASETS.TRAIN
        datasets = [loaded[name] for name in names if name in loaded]
        self._training_data = TrainingData.of(loader, steps_per_epoch(cfg, loader), datasets)
        self._max_epochs = cfg.SOLVER.MAX_EPOCHS
        self.cfg = cfg = solver.resolve_epochs(cfg, loader)
        super().__init__(
            model,
            loader,
            self._build_objectives(model),
            accumulate_steps=cfg.SOLVER.ACCUMULATE_STEPS,
            precision=solver.build_precision(cfg),
            recovery=build_recovery(cfg),
        )
        self.max_iter = cfg.SOLVER.MAX_ITER
        self.watchdog_timeout = cfg.WATCHDOG.TIMEOUT
        self.scheduler = self.build_lr_scheduler(cfg, self.optimizer)
        self.checkpointer = DetectionCheckpointer(
            model, cfg.OUTPUT_DIR, save_frozen=cfg.SOLVER.SAVE_FROZEN, trainer=weakref.proxy(self)
        )
        check_output_dir(cfg.OUTPUT_DIR)
        self._check_evaluation()
        self.register_hooks(self.build_hooks())

    @functools.cached_property
    def _given_cfg(self) -> CfgNode:
        """The config before it was scaled."""
        return self.cfg

    def resume_or_load(self, resume: bool = True) -> None:
        """Resume from the newest good checkpoint in `OUTPUT_DIR`, or else load `MODEL.WEIGHTS`.

        Without `resume`, or without a checkpoint, a new run starts from those weights. `train`
        then moves an earlier run's files to a subfolder.
        """
        weights = self.cfg.MODEL.WEIGHTS
        if self.cfg.OUTPUT_DIR:
            run, given = Run.at(self.cfg.OUTPUT_DIR), self._given_cfg.MODEL.WEIGHTS
            resume = run.should_resume(resume)
            run.open(self._given_cfg, resume)
            if weights == given:  # `open` points it at the file, if the first launch moved that
                weights = self._given_cfg.MODEL.WEIGHTS
        self.checkpointer.resume_or_load(weights, resume=resume)
        self.start_iter = self.iter + 1 if self.resumed else 0

    @reusing_data
    def train(self) -> dict[str, Any]:  # type: ignore[override]
        """Train to `SOLVER.MAX_ITER`. Returns the final evaluation's results, on every rank."""
        if isinstance(self.checkpointer, DetectionCheckpointer):
            self.checkpointer.record_initial_weights()  # if `resume_or_load` was not called
        with self._opened_run() if self.cfg.OUTPUT_DIR else nullcontext():
            super().train(self.start_iter, self.max_iter)
        results = self.results or {}
        if comm.is_main_process():
            verify_results(self.cfg, results)
        return results

    def _opened_run(self) -> Run:
        run, resumed_at = Run.at(self.cfg.OUTPUT_DIR), self.start_iter if self.resumed else None
        if not run.is_decided:  # `resume_or_load` was not called, or this is a second `train`
            run.open(self._given_cfg, self.resumed)
            run.on_load(self.resumed, resumed_at)
        return run

    # The parts

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        return build_model(cfg)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> Optimizer:
        return solver.build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: Optimizer) -> Any:
        return solver.build_lr_scheduler(cfg, optimizer)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        if implements(kind := model_class(cfg), BuildsTrainLoader):
            return kind.build_train_loader(cfg)
        return build_train_loader(cfg)

    @classmethod
    def build_test_loader(cls, cfg: CfgNode, dataset_name: str) -> Any:
        if implements(kind := model_class(cfg), BuildsTestLoader):
            return kind.build_test_loader(cfg, dataset_name)
        return build_test_loader(cfg, dataset_name)

    @classmethod
    def build_evaluator(cls, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        output_dir = os.path.join(cfg.OUTPUT_DIR, "inference")
        if implements(kind := model_class(cfg), BuildsEvaluator):
            return kind.build_evaluator(cfg, dataset_name, output_dir)
        return build.catalog_evaluator(dataset_name, output_dir)

    def build_hooks(self) -> list[HookBase]:
        return build.default_hooks(weakref.proxy(self))

    def build_writers(self) -> list[EventWriter]:
        """Return rank 0's writers: the default ones and those in `WRITERS`."""
        cfg = self.cfg
        extra = [WRITER_REGISTRY.build(w, cfg=cfg, output_dir=cfg.OUTPUT_DIR) for w in cfg.WRITERS]
        # TensorBoard's comes last, since it clears the images and histograms.
        return extra + build.default_writers(cfg.OUTPUT_DIR, self.max_iter)

    auto_scale_workers = staticmethod(solver.auto_scale_workers)

    @classmethod
    def prepare_model(cls, cfg: CfgNode, training: bool = False) -> nn.Module:
        """Return `build_model`'s result, compiled and distributed as `cfg` says."""
        strategy = build_strategy(cfg)
        with strategy.building():
            model = cls.build_model(cfg)
        if lazy_names(model) and _needs_shapes(cfg):
            cls._initialize_lazy(cfg, model, training)
        check_models(model)
        return cls._distribute(cfg, model, adapt_strategy(cfg, strategy, model), training)

    @classmethod
    def _distribute(
        cls, cfg: CfgNode, model: nn.Module, strategy: Strategy, training: bool
    ) -> nn.Module:
        compile_model(cfg, model)
        example_batch = functools.partial(cls._example_batch, cfg, model) if training else None
        return strategy.prepare(model, example_batch=example_batch)

    @classmethod
    def _example_batch(cls, cfg: CfgNode, model: nn.Module, training: bool = True) -> Any:
        with preserved_random_state():
            if training:
                return first_batch(cls.build_loader_for(cfg, model), cfg.RECOVERY.BAD_SAMPLES)
            loader = cls.build_test_loader(cfg, cfg.DATASETS.TEST[0])
            use_model_collate(loader, model)
            # With few samples, some ranks have no batch.
            return comm.broadcast(next(iter(loader), None))

    @classmethod
    def _initialize_lazy(cls, cfg: CfgNode, model: nn.Module, training: bool) -> None:
        if implements(model, HasObjectives) or not (training or cfg.DATASETS.TEST):
            return
        batch = to_device(cls._example_batch(cfg, model, training), device_of(model))
        with preserved_modes(model), EventStorage():
            initialize_lazy(model.train(training), lambda: cls._call(model, batch))

    @classmethod
    def _call(cls, model: nn.Module, batch: Any) -> Any:
        return call_model(model, batch)

    @classmethod
    def build_loader_for(cls, cfg: CfgNode, model: nn.Module) -> Any:
        """Return `build_train_loader`'s result, with the mesh and `collate_fn` of `model`."""
        with strategy_of(model).mesh.as_current():
            loader = cls.build_train_loader(cfg)
        use_model_collate(loader, model)
        return loader

    def _build_objectives(self, model: Any) -> Any:
        def build_optimizer(module: nn.Module) -> Optimizer:
            optimizer = self.build_optimizer(self.cfg, unwrap_model(module))
            return complete_optimizer(self.cfg, model, optimizer)

        whole = unwrap_model(model)
        if implements(model, HasObjectives):
            with parts_of(whole):
                return model.objectives(build_optimizer)
        return build_optimizer(model)

    # Evaluation

    @classmethod
    def test(
        cls,
        cfg: CfgNode,
        model: nn.Module,
        evaluators: DatasetEvaluator | Sequence[DatasetEvaluator] | None = None,
    ) -> dict[str, Any]:
        """Score `model` on each of `DATASETS.TEST`, and write `results.json`.

        Args:
            evaluators: one for each data set; by default those of `build_evaluator`.

        Returns:
            `{dataset: {task: {metric: value}}}` on every rank; for one data set, its own dict.
        """
        names = cfg.DATASETS.TEST
        given = [evaluators] if isinstance(evaluators, DatasetEvaluator) else evaluators
        if given is not None and len(given) != len(names):
            raise InputError(
                f"DATASETS.TEST has {len(names)} entries, for {len(given)} evaluators."
            )
        announce_write(os.path.join(cfg.OUTPUT_DIR, "inference"))  # where evaluators write
        strategy, results = strategy_of(model), {}
        for index, name in enumerate(names):
            with preserved_random_state(), strategy.mesh.as_current():
                loader = cls._checked_test_loader(cfg, name)
                evaluator = given[index] if given else cls.build_evaluator(cfg, name)
            with strategy.evaluation(model):
                results[name] = comm.broadcast(inference_on_dataset(model, loader, evaluator))
            logger.info("Results on %s:", name)
            print_csv_format(results[name])
        if results and cfg.OUTPUT_DIR and comm.is_main_process():
            write_results(cfg.OUTPUT_DIR, results)
        return results[names[0]] if len(results) == 1 else results

    @classmethod
    def _checked_test_loader(cls, cfg: CfgNode, name: str) -> Any:
        with recording_summaries() as loaded:
            loader = cls.build_test_loader(cfg, name)
        check_datasets(f"DATASETS.TEST[{cfg.DATASETS.TEST.index(name)}]", [name], loaded)
        return loader

    @classmethod
    @reusing_data
    def evaluate(cls, cfg: CfgNode, resume: bool = False) -> dict[str, Any]:
        """Run `test` on `MODEL.WEIGHTS` or, with `resume`, the latest checkpoint.

        This is what `--eval-only` does. A file without all of the model's weights is refused.
        """
        cfg, model = load_for_evaluation(cfg, resume, cls.prepare_model)
        results = cls.test(cfg, model)
        if comm.is_main_process():
            verify_results(cfg, results)
        return results

    @property
    def evaluates(self) -> bool:
        """Whether there is anything to evaluate."""
        return bool(self.cfg.DATASETS.TEST) or self._overrides("test")

    def _check_evaluation(self) -> None:
        """Find a wrong test set or evaluator now, rather than after the training."""
        check_expectations(self.cfg.TEST.EXPECTED_RESULTS)
        if not self._overrides("test"):
            with preserved_random_state():
                for name in self.cfg.DATASETS.TEST:
                    if not self._overrides("build_test_loader"):
                        DatasetCatalog.resolve(name)
                        if comm.get_world_size() > 1:
                            self._checked_test_loader(self.cfg, name)
                    self.build_evaluator(self.cfg, name)

    def _overrides(self, method: str) -> bool:
        own = getattr(getattr(self, method), "__func__", None)
        return own is not getattr(DefaultTrainer, method).__func__

    # The saved state

    def review_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Log the changes to the config and the data, and refuse those that cannot apply."""
        if self._config_state is None:
            return
        if "config" in state_dict:
            review_changes(state_dict["config"], self._config_state)
        self._training_data.continue_from(state_dict, self._max_epochs)
        if self._max_epochs and self._training_data.first_iteration:
            build.change_length(self, self._training_data.length(self._max_epochs))

    def state_dict(self) -> dict[str, Any]:
        if self._config_state is None:
            return super().state_dict()
        records = {"config": self._config_state, "training_data": self._training_data.state_dict()}
        return super().state_dict() | records


def _needs_shapes(cfg: CfgNode) -> bool:
    """Return whether lazy modules cannot be left for the first step to initialize."""
    reads_shapes = cfg.SOLVER.OPTIMIZER.lower() in ("adagrad", "muon")
    saves_first = cfg.RECOVERY.ROLLBACKS > 0
    wraps = comm.get_world_size() > 1 or cfg.MODEL.ACTIVATION_CHECKPOINTING
    return wraps or reads_shapes or saves_first
