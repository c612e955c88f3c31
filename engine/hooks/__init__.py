"""The hook registry and the built-in hooks."""

from engine.loop.hook_base import Priority
from engine.loop.period import Period

from .best import BestCheckpointer
from .callback import CallbackHook
from .checkpointing import PeriodicCheckpointer
from .evaluation import EvalHook
from .precise_bn import PreciseBN
from .profiling import TorchMemoryStats, TorchProfiler
from .registry import HOOK_REGISTRY
from .scheduler import LRScheduler
from .timing import IterationTimer
from .writing import PeriodicWriter

__all__ = [
    "HOOK_REGISTRY",
    "BestCheckpointer",
    "CallbackHook",
    "EvalHook",
    "IterationTimer",
    "LRScheduler",
    "Period",
    "PeriodicCheckpointer",
    "PeriodicWriter",
    "PreciseBN",
    "Priority",
    "TorchMemoryStats",
    "TorchProfiler",
]
