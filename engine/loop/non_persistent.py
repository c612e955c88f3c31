"""The non-persistent buffers that training has changed, which a model's state dict leaves out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from engine.parallel import unwrap_model
from engine.parallel.buffers import (
    buffers_of,
    non_persistent_names,
    owner_of,
    set_buffer,
    settings_of,
)
from engine.utils.tensors import digest

State = dict[str, dict[str, Any] | None]


class NonPersistentBuffers:
    """A checkpointable for those buffers, and for the plain attributes of their modules.

    Such an attribute is often the size of a cached table, so the two must be restored together.
    An unchanged buffer is saved as None, so a constant that is edited before a resume takes effect.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = unwrap_model(model)
        self._digests = {name: digest(buffer) for name, buffer in self._buffers().items()}
        self._settings = {m: settings_of(m) for m in self._model.modules() if m._buffers}

    def _buffers(self) -> dict[str, torch.Tensor]:
        """A subclass, such as a fake tensor in a memory prediction, may have no values."""
        names, buffers = non_persistent_names(self._model), buffers_of(self._model)
        return {name: b for name, b in buffers.items() if name in names and type(b) is torch.Tensor}

    def state_dict(self) -> State:
        state: State = {}
        for name, buffer in self._buffers().items():
            state[name] = None
            if digest(buffer) != self._digests.get(name):
                module, _ = owner_of(self._model, name)
                changed = settings_of(module).items() - self._settings.get(module, {}).items()
                state[name] = {
                    "values": buffer.detach().clone(),
                    "attributes": dict(sorted(changed)),
                }
        return state

    def load_state_dict(self, state: State) -> None:
        modules = dict(self._model.named_modules())
        for name, saved in state.items():
            path, _, attribute = name.rpartition(".")
            if saved and (module := modules.get(path)) is not None:
                if not hasattr(module, attribute):
                    module.register_buffer(attribute, None, persistent=False)
                set_buffer(self._model, name, saved["values"])
                vars(module).update(saved["attributes"])
                self._digests.pop(name, None)
                self._settings[module] = {
                    key: value
                    for key, value in self._settings.get(module, {}).items()
                    if key not in saved["attributes"]
                }


def merged(states: Sequence[State]) -> State:
    """Join ranks' states, since a pipeline's stage has only its own buffers. Earlier ones win."""
    return {name: saved for state in reversed(states) for name, saved in state.items()}
