"""The hook registry and the built-in hooks."""

from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority
from engine.loop.period import Period

from .best import BestCheckpointer
from .callback import CallbackHook
from .checkpointing import PeriodicCheckpointer
from .ema import EMA
from .evaluation import EvalHook, before_eval_only
from .grad_norm import GradNorm
from .memory import MemoryBreakdown, OutOfMemoryReport
from .patience import EarlyStopping, ReduceLROnPlateau
from .precise_bn import PreciseBN
from .profiling import TorchMemoryStats, TorchProfiler
from .scheduler import LRScheduler
from .time_limit import TimeLimit
from .timing import IterationTimer
from .validation_loss import ValidationLoss
from .writing import PeriodicWriter

__all__ = [
    "EMA",
    "HOOK_REGISTRY",
    "BestCheckpointer",
    "CallbackHook",
    "EarlyStopping",
    "EvalHook",
    "GradNorm",
    "HookBase",
    "IterationTimer",
    "LRScheduler",
    "MemoryBreakdown",
    "OutOfMemoryReport",
    "Period",
    "PeriodicCheckpointer",
    "PeriodicWriter",
    "PreciseBN",
    "Priority",
    "ReduceLROnPlateau",
    "TimeLimit",
    "TorchMemoryStats",
    "TorchProfiler",
    "ValidationLoss",
    "before_eval_only",
]
