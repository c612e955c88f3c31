"""How a model is spread over devices."""

from .build import build_strategy
from .ddp import create_ddp_model
from .objective import Objective
from .strategy import Strategy, strategy_of
from .wrappers import unwrap_model

__all__ = [
    "Objective",
    "Strategy",
    "build_strategy",
    "create_ddp_model",
    "strategy_of",
    "unwrap_model",
]
