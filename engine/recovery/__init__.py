"""What to do about a bad step: skip it, roll back, replace a sample, or split it."""

from .build import build_recovery
from .policies import Recovery

__all__ = ["Recovery", "build_recovery"]
