"""How a model is spread over devices."""

from .build import build_strategy
from .ddp import create_ddp_model as create_ddp_model
from .objective import Objective
from .strategy import Strategy
from .strategy import strategy_of as strategy_of
from .wrappers import unwrap_model

__all__ = [
    "Objective",
    "Strategy",
    "build_strategy",
    "unwrap_model",
]
