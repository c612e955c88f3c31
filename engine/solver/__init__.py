"""Optimizers, schedules, gradient clipping and precision."""

from .build import (
    auto_scale_workers,
    build_lr_scheduler,
    build_optimizer,
    build_precision,
    resolve_epochs,
)
from .clipping import GradientClipper
from .precision import Precision
from .schedules import LRMultiplier, WarmupParamScheduler

__all__ = [
    "GradientClipper",
    "LRMultiplier",
    "Precision",
    "WarmupParamScheduler",
    "auto_scale_workers",
    "build_lr_scheduler",
    "build_optimizer",
    "build_precision",
    "resolve_epochs",
]
