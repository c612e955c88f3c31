"""The settings that trade memory for speed: the layout, recomputation and accumulation."""

import bisect
import math
from collections.abc import Iterator

from engine.benchmark.memory.dry_run import with_overrides
from engine.benchmark.memory.predict import batch_unit, count_stages
from engine.config import CfgNode, flatten
from engine.solver import auto_scale_workers

from .isolation import OUT_OF_MEMORY, REFUSED, Failure
from .peaks import Changes, Peaks

ACCUMULATION, RECOMPUTATION = "SOLVER.ACCUMULATE_STEPS", "MODEL.ACTIVATION_CHECKPOINTING"
STRATEGY, TENSOR_SIZE = "PARALLEL.STRATEGY", "PARALLEL.TENSOR.SIZE"
_SHARD_SIZE, _LOW_GATHER = "PARALLEL.FSDP.SHARD_SIZE", "PARALLEL.FSDP.LOW_PRECISION_GATHER"
PLAN_KEYS = {ACCUMULATION, RECOMPUTATION, STRATEGY, TENSOR_SIZE, _SHARD_SIZE}
BFLOAT16: Changes = {"SOLVER.AMP.ENABLED": True, "SOLVER.AMP.DTYPE": "bfloat16"}
_RANKS_PER_MACHINE = 8  # the usual number, which hybrid sharding and tensor parallelism stay within


def can_use_bfloat16(cfg: CfgNode) -> bool:
    return not cfg.SOLVER.AMP.ENABLED and cfg.MODEL.DTYPE == "float32"


class MemoryPlans:
    """Lists the plans for a job of `world_size` ranks, each with the least accumulation that fits.

    All changes are relative to `cfg`.
    """

    def __init__(self, cfg: CfgNode, world_size: int, peaks: Peaks, memory_limit: int) -> None:
        self.cfg, self.world_size = cfg, world_size
        self.peaks, self.memory_limit = peaks, memory_limit
        self._values = flatten(cfg)
        scaled = auto_scale_workers(cfg, cfg.SOLVER.SCALE_TO_WORLD_SIZE or world_size)
        self._batch = scaled.SOLVER.IMS_PER_BATCH

    def trimmed(self, changes: Changes) -> Changes:
        """Return `changes` without those that change nothing."""
        usual = self._values | ({STRATEGY: "ddp"} if self._values[STRATEGY] == "auto" else {})
        return {
            key: value
            for key, value in changes.items()
            if value not in (usual[key], self._values[key])
        }

    def fits(self, changes: Changes) -> bool:
        """Return whether the prediction is within the limit. Without one, it may be."""
        peak = self.peaks.predict(self.trimmed(changes))
        if isinstance(peak, Failure):
            return peak.outcome not in (REFUSED, OUT_OF_MEMORY)
        return peak <= self.memory_limit

    def effect_on_results(self, changes: Changes, before: Changes | None = None) -> str:
        """Return how `changes`, in place of `before`, alter the results by design, if they do."""
        old, new = self._values | (before or {}), self._values | changes
        changed = {key for key in (ACCUMULATION, TENSOR_SIZE) if old[key] != new[key]}
        is_cut_anew = (old[STRATEGY] == "pipeline") != (new[STRATEGY] == "pipeline")
        if self.peaks.traits.has_batch_norm and (changed or is_cut_anew):
            return "BatchNorm computes its statistics over micro-batches of another size."
        if self.peaks.traits.has_dropout and TENSOR_SIZE in changed and new[TENSOR_SIZE] > 1:
            return "Dropout on split activations has the same mask on each rank of a group."
        return ""

    def ways_to_fit(self, allow_precision: bool) -> list[Iterator[Changes]]:
        """Return groups of plans. Each alters the results more than those before it."""
        precisions = [{}, BFLOAT16] if allow_precision and can_use_bfloat16(self.cfg) else [{}]
        return [*map(self.plans, precisions), *map(self._altering_plans, precisions)]

    def _altering_plans(self, base: Changes) -> Iterator[Changes]:
        """Those with the largest micro-batches come first."""
        plans = filter(self.effect_on_results, self.plans(base, keeps_results=False))
        yield from sorted(plans, key=lambda plan: (self._values | plan)[ACCUMULATION])

    def plans(self, base: Changes, keeps_results: bool = True) -> Iterator[Changes]:
        """Yield `base` with each plan, from the least communication and recomputation to the most.

        A plan that nothing can make fit is yielded with the most accumulation.
        """
        for layouts in (self._data_parallel_layouts(), self._model_parallel_layouts()):
            short_of_memory: list[Changes] = []
            for recomputes in (False, True):
                for layout in short_of_memory if recomputes else layouts:
                    plan = base | layout | {RECOMPUTATION: recomputes}
                    if keeps_results and self.effect_on_results(plan):
                        continue
                    plan = self._with_least_accumulation(plan, keeps_results)
                    if not recomputes and (plan[ACCUMULATION] > 1 or not self.fits(plan)):
                        short_of_memory.append(layout)
                    yield self.trimmed(plan)

    def accumulation_choices(self, changes: Changes) -> list[int]:
        """Return the numbers of steps that divide each rank's batch, in rising order."""
        unit = batch_unit(with_overrides(self.cfg, changes | {ACCUMULATION: 1}), self.world_size)
        return [
            steps for steps in range(1, self._batch // unit + 1) if not self._batch % (unit * steps)
        ]

    def _with_least_accumulation(self, plan: Changes, keeps_results: bool) -> Changes:
        own = plan.get(ACCUMULATION, self._values[ACCUMULATION])
        choices = [plan | {ACCUMULATION: steps} for steps in self.accumulation_choices(plan)]
        choices = [each for each in choices if not (keeps_results and self.effect_on_results(each))]
        if not choices:
            return plan | {ACCUMULATION: own}
        if self.fits(choices[0]):
            return choices[0]
        if not self.fits(choices[-1]):
            return choices[-1]
        return choices[bisect.bisect_left(choices, True, 1, len(choices) - 1, key=self.fits)]

    def _data_parallel_layouts(self) -> list[Changes]:
        size, parallel = self.world_size, self.cfg.PARALLEL
        if size == 1 or parallel.DEVICES_PER_RANK > 1 or parallel.STRATEGY == "dp":
            return [{}]
        group = math.gcd(size, _RANKS_PER_MACHINE)
        group = group if group < size else group // 2
        hybrid = [_layout("fsdp", shard_size=group)] if group > 1 else []
        return [
            {},
            *filter(self.trimmed, [_layout("ddp"), _layout("zero"), *hybrid, _layout("fsdp")]),
        ]

    def _model_parallel_layouts(self) -> list[Changes]:
        if len(self._data_parallel_layouts()) == 1:
            return []
        size, traits, layouts = self.world_size, self.peaks.traits, []
        for group in (2, 4, _RANKS_PER_MACHINE) if traits.has_tensor_plan else ():
            if size % group == 0:
                names = ("ddp", "fsdp") if group < size else ("ddp",)
                layouts += [_layout(name, group) for name in names]
        if traits.has_pipeline_layers and self._values[STRATEGY] != "pipeline":
            layouts.append(self._pipeline())
        return [*filter(self.trimmed, layouts)]

    def _pipeline(self) -> Changes:
        layout, pipeline = _layout("pipeline"), self.cfg.PARALLEL.PIPELINE
        is_large = (
            self.world_size > _RANKS_PER_MACHINE and self.world_size % _RANKS_PER_MACHINE == 0
        )
        if is_large and not (pipeline.STAGES or pipeline.BALANCE):
            layout["PARALLEL.PIPELINE.STAGES"] = _RANKS_PER_MACHINE
        stages = count_stages(with_overrides(self.cfg, layout), self.world_size)
        return layout | {"PARALLEL.PIPELINE.CHUNKS": max(pipeline.CHUNKS, stages)}


def _layout(strategy: str, tensor_size: int = 1, shard_size: int = 0) -> Changes:
    layout: Changes = {STRATEGY: strategy, TENSOR_SIZE: tensor_size, _SHARD_SIZE: shard_size}
    return layout if strategy == "fsdp" else layout | {_LOW_GATHER: False}
