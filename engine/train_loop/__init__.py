"""The training loop and the training step. The public names are exported by ``engine``."""

from engine.loop.hook_base import HookBase as HookBase

from .base import TrainerBase as TrainerBase
from .simple import AMPTrainer as AMPTrainer
from .simple import SimpleTrainer as SimpleTrainer
