"""A hook for `IMPORTS`, which sends a signal to the whole job."""

import os
import signal

from engine import HookBase, comm
from engine.hooks import HOOK_REGISTRY


@HOOK_REGISTRY.register()
class SignalGroup(HookBase):
    def __init__(self, name, at):
        self._signal, self._at = signal.Signals[name], at

    def before_step(self):
        if self.trainer.iter == self._at and comm.is_main_process():
            os.killpg(0, self._signal)
