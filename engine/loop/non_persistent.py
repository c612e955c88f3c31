"""The non-persistent buffers that training has changed, which a model's state dict leaves out."""

from typing import Any

import torch
from torch import nn

from engine.parallel import unwrap_model
from engine.parallel.buffers import buffers_of, is_persistent, numbers_of, owner_of, set_buffer

from .saved_state import digest


class NonPersistentBuffers:
    """A checkpointable for those buffers, and for the numbers that their modules keep beside them.

    Such a number is often the length of a cached table, so the two must be restored together. An
    unchanged buffer is not saved, so a constant that is edited before a resume takes effect.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = unwrap_model(model)
        self._digests = {name: digest(buffer) for name, buffer in self._buffers().items()}
        self._numbers = {module: numbers_of(module) for module in self._model.modules()}

    def _buffers(self) -> dict[str, torch.Tensor]:
        """A subclass, such as a fake tensor in a memory prediction, may have no values."""
        return {
            name: buffer
            for name, buffer in buffers_of(self._model).items()
            if type(buffer) is torch.Tensor and not is_persistent(self._model, name)
        }

    def state_dict(self) -> dict[str, Any]:
        state = {}
        for name, buffer in self._buffers().items():
            if digest(buffer) != self._digests.get(name):
                module, _ = owner_of(self._model, name)
                initial = self._numbers.get(module, {})
                numbers = {k: v for k, v in numbers_of(module).items() if v != initial.get(k)}
                state[name] = {"values": buffer.detach().clone(), "numbers": numbers}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        modules = dict(self._model.named_modules())
        for name, saved in state.items():
            path, _, attribute = name.rpartition(".")
            if (module := modules.get(path)) is not None:
                if not hasattr(module, attribute):
                    module.register_buffer(attribute, None, persistent=False)
                set_buffer(self._model, name, saved["values"])
                vars(module).update(saved["numbers"])
                self._digests.pop(name, None)
                self._numbers.pop(module, None)
