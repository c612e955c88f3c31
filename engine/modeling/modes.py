"""Which of a model's modules are in training mode, and which in eval mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


@contextmanager
def preserved_modes(model: nn.Module) -> Iterator[None]:
    """Restore the mode of each of the model's modules after the block."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        if model.training != modes[model]:
            model.train(modes[model])  # a model may override this to do more than set flags
        for module, training in modes.items():
            module.training = training


class TrainingModes:
    """Puts a model in training mode, except for the frozen parts that arrive in eval mode.

    Such a part has parameters, all of them frozen, and a parent in training mode. So a model that
    arrives wholly in eval mode has none. The state is the modes that hooks have changed since.

    Args:
        model: the model as it is called.
        unwrapped: the model inside its wrappers, which are no parents in this sense.
    """

    def __init__(self, model: nn.Module, unwrapped: nn.Module) -> None:
        self._model = unwrapped
        self._eval_parts = [
            part
            for parent in unwrapped.modules()
            for part in parent.children()
            if parent.training and not part.training and _is_frozen(part)
        ]
        model.train()
        self.keep_eval_parts()
        self._at_start = self._modes()

    def keep_eval_parts(self) -> None:
        """Undo what `model.train()`, as after a hook's own evaluation, has done to those parts."""
        for part in self._eval_parts:
            if part.training and _is_frozen(part):
                part.eval()

    def state_dict(self) -> dict[str, bool]:
        if not self._model.training:  # it is saved during an evaluation
            return {}
        modes = self._modes().items()
        return {name: mode for name, mode in modes if mode != self._at_start.get(name, mode)}

    def load_state_dict(self, state: dict[str, bool]) -> None:
        for name, module in self._model.named_modules():
            module.training = state.get(name, module.training)

    def reset(self) -> None:
        """Undo the hooks' changes, before a load of an earlier state that may not have them."""
        self.load_state_dict(self._at_start)

    def _modes(self) -> dict[str, bool]:
        return {name: module.training for name, module in self._model.named_modules()}


def _is_frozen(part: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in part.parameters()} == {False}
