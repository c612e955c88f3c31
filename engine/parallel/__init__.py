"""Parallelism strategies."""

from .build import build_strategy
from .ddp import create_ddp_model as create_ddp_model
from .full_state import full_state_dict
from .lookup import strategy_of
from .objective import Objective
from .strategy import Strategy
from .wrappers import unwrap_model

__all__ = [
    "Objective",
    "Strategy",
    "build_strategy",
    "full_state_dict",
    "strategy_of",
    "unwrap_model",
]
