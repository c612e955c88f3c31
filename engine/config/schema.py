"""The engine's config keys, with their defaults, limits and documentation."""

import os
from typing import Any

import torch

from engine import comm

from .keys import Key, add_key


def key(name: str, default: Any, doc: str, **options: Any) -> None:
    """Like `define_key`, but without loading the tasks."""
    add_key(Key(name, default, doc, **options))


def best_device(ranks: int = 1) -> str:
    """Return the best device type for a job of at least `ranks`, creating no CUDA context."""
    if torch.cuda.device_count():
        return "cuda"
    ranks = max(ranks, comm.get_world_size(), int(os.environ.get("WORLD_SIZE") or 1))
    return "mps" if ranks == 1 and torch.backends.mps.is_available() else "cpu"


# fmt: off
key("VERSION", 2, "The config format, as in Detectron2.", choices=(2,))
key("OUTPUT_DIR", "./output", "The run folder: a local path or `s3://bucket/prefix`.",
    per_machine=True)
key("SEED", -1, "Seeds everything. A negative value picks a seed, which `config.yaml` records.")
key("IMPORTS", (), "Module names or `.py` paths, imported on every rank first.", items=str,
    per_machine=True)
key("HOOKS", [], "Extra hooks: a list of `{NAME, arguments...}`.", items=dict)
key("WRITERS", [], "Extra writers: a list of `{NAME, arguments...}`.", items=dict, per_machine=True)
key("LOG_PERIOD", 20, "Iterations between two writes of the metrics.", minimum=1)
key("DETERMINISTIC", False, "Ask torch for deterministic kernels, for exact bits on CUDA.")
key("CUDNN_BENCHMARK", False, "Let cuDNN time its algorithms; helps when shapes are fixed.",
    per_machine=True)
key("FLOAT32_PRECISION", "", "For float32 products; `high` allows TF32. Empty keeps torch's own.",
    choices=("", "highest", "high", "medium"))
key("NUM_THREADS", 0, "torch's CPU threads on each rank; 0 divides the cores among the ranks.",
    minimum=0, per_machine=True)
key("KEEP_FREED_MEMORY", False, "Make glibc's `malloc` keep freed host memory for reuse. "
    "It can speed up steps that allocate large CPU tensors.", per_machine=True)

key("MODEL.META_ARCHITECTURE", "", "A name in `META_ARCH_REGISTRY`, built as `Name(cfg)`.")
key("MODEL.ARGS", {}, "Free-form settings for the model.", free_form=True)
key("MODEL.WEIGHTS", "", "A path or URL of weights to start from.", per_machine=True)
key("MODEL.DEVICE", best_device, "`cuda`, `cuda:N` for one rank, `mps` or `cpu`. The default is "
    "the best one present; on a Mac, `cpu` for several ranks.", per_machine=True)
key("MODEL.DTYPE", "float32", "The type in which the weights are kept.",
    choices=("float32", "bfloat16", "float16"))
key("MODEL.SYNC_BN", False, "Compute BatchNorm statistics over all ranks, on CPU too.")
key("MODEL.ACTIVATION_CHECKPOINTING", False, "Recompute activations in the backward pass.")
key("MODEL.BLOCKS", (), "Class names or name patterns of the modules that FSDP and activation "
    "checkpointing treat as units. Empty finds the repeated layers.", items=str)
key("MODEL.CHANNELS_LAST", False, "Keep 4-D weights in the channels-last layout.")
key("MODEL.COMPILE.ENABLED", False, "Run the model through `torch.compile`.")
key("MODEL.COMPILE.BACKEND", "inductor", "`torch.compile`'s backend.")
key("MODEL.COMPILE.MODE", "default", "`torch.compile`'s mode; `reduce-overhead` uses CUDA graphs.",
    choices=("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"))

key("DATASETS.TRAIN", (), "Names or paths of the training sets, which are joined.", items=str)
key("DATASETS.TEST", (), "Names or paths of the sets to evaluate, one by one.", items=str)

key("DATALOADER.NUM_WORKERS", -1, "Loader processes for each rank; -1 chooses from the free cores.",
    minimum=-1, per_machine=True)
key("DATALOADER.PREFETCH_FACTOR", 2, "Batches that each worker keeps ready.", minimum=1,
    per_machine=True)
key("DATALOADER.SAMPLER_TRAIN", "TrainingSampler", "How training samples are drawn.",
    choices=("TrainingSampler", "RepeatFactorTrainingSampler"))
key("DATALOADER.REPEAT_THRESHOLD", 0.0, "Classes rarer than this are repeated.", minimum=0)
key("DATALOADER.REPEAT_SQRT", True, "Repeat by the square root of a class's rarity.")
key("DATALOADER.ASPECT_RATIO_GROUPING", True, "Detection: batch wide and tall images apart.")
key("DATALOADER.FILTER_EMPTY_ANNOTATIONS", True, "Detection: skip images without objects.")

key("SOLVER.OPTIMIZER", "SGD", "A name from `torch.optim`.")
key("SOLVER.OPTIMIZER_ARGS", {}, "Further arguments for the optimizer, such as `betas`.",
    free_form=True)
key("SOLVER.IMS_PER_BATCH", 16, "Samples in one update, over all ranks and micro-batches.",
    minimum=1)
key("SOLVER.ACCUMULATE_STEPS", 1, "Micro-batches in each update.", minimum=1)
key("SOLVER.MAX_ITER", 40000, "The length in updates.", minimum=0)
key("SOLVER.MAX_EPOCHS", 0.0, "The length in epochs. Of this and `MAX_ITER`, the one set last "
    "wins; 0 is unset.", minimum=0)
key("SOLVER.BASE_LR", 0.001, "The learning rate before the schedule scales it.", minimum=0)
key("SOLVER.MOMENTUM", 0.9, "For optimizers that take a momentum.", minimum=0)
key("SOLVER.NESTEROV", False, "Use Nesterov's momentum.")
key("SOLVER.WEIGHT_DECAY", 0.0001, "Weight decay.", minimum=0)
key("SOLVER.WEIGHT_DECAY_NORM", 0.0, "Weight decay of normalization layers; None uses "
    "`WEIGHT_DECAY`.", minimum=0, optional=float)
key("SOLVER.WEIGHT_DECAY_BIAS", None, "Weight decay of biases; None uses `WEIGHT_DECAY`.",
    minimum=0, optional=float)
key("SOLVER.BIAS_LR_FACTOR", 1.0, "Scales the learning rate of biases.", minimum=0)
key("SOLVER.PARAM_GROUPS", [], "`{PATTERN, LR_FACTOR, WEIGHT_DECAY}` rows, matched on parameter "
    "names.", items=dict)
key("SOLVER.LR_SCHEDULER_NAME", "WarmupMultiStepLR", "The schedule.",
    choices=("WarmupMultiStepLR", "WarmupCosineLR", "WarmupStepWithFixedGammaLR"))
key("SOLVER.STEPS", (30000,), "Iterations at which `WarmupMultiStepLR` decays.", items=int)
key("SOLVER.GAMMA", 0.1, "The factor of each decay.", minimum=0)
key("SOLVER.NUM_DECAYS", 3, "Evenly spaced decays of `WarmupStepWithFixedGammaLR`.", minimum=0)
key("SOLVER.BASE_LR_END", 0.0, "The final learning rate of `WarmupCosineLR`.", minimum=0)
key("SOLVER.WARMUP_ITERS", 1000, "The length of the warm-up.", minimum=0)
key("SOLVER.WARMUP_FACTOR", 0.001, "The factor on the rate at the start of the warm-up.",
    minimum=0)
key("SOLVER.WARMUP_METHOD", "linear", "The warm-up's shape.", choices=("linear", "constant"))
key("SOLVER.RESCALE_INTERVAL", False, "Fit the whole schedule into the time after the warm-up.")
key("SOLVER.PLATEAU_METRIC", "", "What torch's `ReduceLROnPlateau` watches. Empty is the "
    "validation loss, or else the training loss.")
key("SOLVER.REFERENCE_WORLD_SIZE", 0, "The ranks that this config was written for. On another "
    "number, the batch, rate and lengths are scaled. 0 never scales.", minimum=0)
key("SOLVER.SCALE_TO_WORLD_SIZE", 0, "The ranks to scale to; 0 is the job's own. `config.yaml` "
    "records it, so that a resume keeps the first launch's values.", minimum=0)
key("SOLVER.CHECKPOINT_PERIOD", 5000, "Iterations between checkpoints; 0 for none.", minimum=0)
key("SOLVER.CHECKPOINT_EPOCHS", 0, "Epochs between checkpoints; replaces the period if set.",
    minimum=0)
key("SOLVER.MAX_TO_KEEP", 0, "Periodic checkpoints to keep; 0 or None keeps all.",
    minimum=0, optional=int)
key("SOLVER.SAVE_FROZEN", True, "False leaves frozen parameters out of periodic checkpoints, and "
    "keeps their checksums.")
key("SOLVER.CLIP_GRADIENTS.ENABLED", False, "Clip the gradients before each update.")
key("SOLVER.CLIP_GRADIENTS.CLIP_TYPE", "value", "By element, by each tensor's norm, or by the "
    "whole model's norm.", choices=("value", "norm", "full_model"))
key("SOLVER.CLIP_GRADIENTS.CLIP_VALUE", 1.0, "The limit.", minimum=0)
key("SOLVER.CLIP_GRADIENTS.NORM_TYPE", 2.0, "The p of the norm; `.inf` for the maximum.", minimum=0)
key("SOLVER.AMP.ENABLED", False, "Train in mixed precision.")
key("SOLVER.AMP.DTYPE", "", "Empty means `float16` on CUDA and `bfloat16` elsewhere.",
    choices=("", "bfloat16", "float16"))

key("TEST.IMS_PER_BATCH", 0, "Samples in each rank's evaluation batch; 0 takes the size of its "
    "training micro-batch.", minimum=0)
key("TEST.EVAL_PERIOD", 0, "Iterations between evaluations; 0 for only the final one.", minimum=0)
key("TEST.EVAL_EPOCHS", 0, "Epochs between evaluations; replaces the period if set.", minimum=0)
key("TEST.EXPECTED_RESULTS", [], "`[task, metric, value, tolerance]` rows; a miss fails the run.",
    items=list)
key("TEST.PRECISE_BN.ENABLED", False, "Recompute BatchNorm statistics before each evaluation.")
key("TEST.PRECISE_BN.NUM_ITER", 200, "The batches to compute them from.", minimum=1)

key("PARALLEL.STRATEGY", "auto", "The parallelism strategy. `auto` is `ddp` on several ranks.",
    choices=("auto", "ddp", "dp", "zero", "fsdp", "pipeline"))
key("PARALLEL.DEVICES_PER_RANK", 1, "Groups the `--num-gpus` devices, for `dp` and for models that "
    "span devices.", minimum=1)
key("PARALLEL.DDP.FIND_UNUSED_PARAMETERS", False, "Allow parameters that a step does not use.")
key("PARALLEL.DDP.BROADCAST_BUFFERS", False, "Send rank 0's buffers to the others at each step.")
key("PARALLEL.DDP.STATIC_GRAPH", False, "Tell DDP that every step runs the same graph.")
key("PARALLEL.DDP.BUCKET_CAP_MB", 25.0, "The size of a gradient bucket.", minimum=0)
key("PARALLEL.DDP.COMPRESSION", "", "Send gradients in this type.",
    choices=("", "float16", "bfloat16"))
key("PARALLEL.DDP.SHARED_MEMORY", True, "CPU ranks of one machine sum gradients in shared memory.")
key("PARALLEL.DDP.WRAPPER", "", "The dotted name of a class to use in place of torch's DDP.")
key("PARALLEL.DP.DEVICES", (), "The GPUs that `dp` uses; empty for all of the rank's.", items=int,
    per_machine=True)
key("PARALLEL.DP.BATCH_DIM", 0, "The dimension along which `dp` splits tensors.", minimum=0)
key("PARALLEL.FSDP.SHARD_SIZE", 0, "Shard within groups of this many ranks, and replicate across "
    "them; 0 for all.", minimum=0)
key("PARALLEL.FSDP.LOW_PRECISION_GATHER", False, "With `SOLVER.AMP`, gather weights in its type.")
key("PARALLEL.TENSOR.SIZE", 1, "The consecutive ranks that share each layer of the model's plan, "
    "and so get the same samples.", minimum=1)
key("PARALLEL.PIPELINE.STAGES", 0, "The number of stages; 0 for one on each rank.", minimum=0)
key("PARALLEL.PIPELINE.CHUNKS", 4, "The number of chunks in each micro-batch.", minimum=1)
key("PARALLEL.PIPELINE.SCHEDULE", "1f1b", "The order of forward and backward passes.",
    choices=("1f1b", "gpipe"))
key("PARALLEL.PIPELINE.BALANCE", (), "The number of layers in each stage; empty balances them by "
    "measured memory.", items=int)

key("RECOVERY.NON_FINITE", "stop", "What to do about a step whose loss or gradient is not finite.",
    choices=("stop", "skip"))
key("RECOVERY.SPIKE_SIGMAS", 0.0, "Skip a step whose loss or gradient norm is this many deviations "
    "above the recent ones; 0 never does.", minimum=0)
key("RECOVERY.MAX_SKIPS", 20, "Skips in a row, after which the run rolls back or stops.", minimum=1)
key("RECOVERY.ROLLBACKS", 0, "How often the run may return to a checkpoint from before those "
    "skips, and pass over the data that led there.", minimum=0)
key("RECOVERY.BAD_SAMPLES", 0, "How many distinct training samples that fail to load may be "
    "replaced by others.", minimum=0)
key("RECOVERY.OUT_OF_MEMORY", "stop", "`split` makes a step that runs out of memory again, in "
    "smaller micro-batches.", choices=("stop", "split"))

key("WATCHDOG.TIMEOUT", 1800.0, "Seconds without progress before a hang is reported; 0 turns the "
    "watchdog off.", minimum=0, per_machine=True)
key("WATCHDOG.SCORING_TIMEOUT", 0.0, "The same for an evaluator's `evaluate`, which may be long "
    "and silent; 0 is ten times `TIMEOUT`.", minimum=0, per_machine=True)
# fmt: on
