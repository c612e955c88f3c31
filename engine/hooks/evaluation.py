"""The hook that evaluates during training."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from engine import comm
from engine.evaluation import flatten_results_dict
from engine.loop.dispatcher import by_key
from engine.loop.hook_base import HOOK_REGISTRY, HookBase, Priority, overrides
from engine.loop.period import Period
from engine.loop.saved_state import saved_hook_state
from engine.modeling.modes import preserved_modes
from engine.parallel import strategy_of, unwrap_model
from engine.utils import InputError, preserved_random_state, report_progress
from engine.utils.signals import stop_signals

from .checks import require_whole_model


@HOOK_REGISTRY.register()
class EvalHook(HookBase):
    """Calls `eval_function` every `eval_period`, and records the numbers that it returns.

    The run is saved first, so no progress is lost if an evaluation fails or is interrupted.

    Args:
        eval_period: iterations, or epochs as in `"2 epochs"`; 0 evaluates only at the end.
        eval_function: returns a nested dict of numbers, at least on rank 0.
        eval_after_train: whether to evaluate at the end.

    Attributes:
        preserves_random_state: with False, what an evaluation draws changes the training after it.
        preserves_modes: with False, an evaluation ends with `model.train()`.
    """

    priority = Priority.EVALUATION
    preserves_random_state = preserves_modes = True
    _timed_as = "evaluation"
    _eval_after_train = True
    _has_interrupted_training = False
    _evaluated_at: int | None = None

    def __init__(
        self,
        eval_period: int | str,
        eval_function: Callable[[], Mapping[str, Any] | None],
        eval_after_train: bool = True,
    ) -> None:
        self.period = Period.of(eval_period)
        self._func = eval_function
        self._eval_after_train = eval_after_train

    def before_train(self) -> None:
        require_whole_model(self)

    def after_step(self) -> None:
        trainer = self.trainer
        if not self.period.is_due(trainer):
            return
        if trainer.iter + 1 == trainer.max_iter and self._eval_after_train:
            return
        if trainer.on_all_ranks(self):
            trainer.storage.losses.share()
            trainer.secure_progress()
        self._has_interrupted_training |= not trainer.is_last_step
        self._evaluate()

    def after_train(self) -> None:
        trainer = self.trainer
        due = self._eval_after_train and self._evaluated_at != trainer.finished_iter
        if due and trainer.error is None:
            if trainer.on_all_ranks(self):
                comm.synchronize()  # rank 0 may still be writing the final checkpoint
            self._evaluate()

    def _speed_advice(self) -> str:
        if not self._has_interrupted_training:
            return ""
        return f"Evaluation stands out: evaluate less often ({self._period_setting()})."

    def _period_setting(self) -> str:
        return "TEST.EVAL_EPOCHS" if self.period.in_epochs else "TEST.EVAL_PERIOD"

    def _evaluate(self) -> None:
        self._do_eval()
        self._evaluated_at = self.trainer.finished_iter

    def _do_eval(self) -> None:
        """Subclasses override this, and call `_func`, as in Detectron2."""
        trainer = self.trainer
        with evaluation_context(self, self.preserves_random_state):
            results = self._func()
        if not self.preserves_modes and (model := getattr(trainer, "model", None)) is not None:
            model.train(model.training)
        if trainer.on_all_ranks(self):
            results = comm.broadcast(results)
        trainer.results = results or {}
        for name, value in _flat_scalars(results or {}).items():
            trainer.storage.put_scalar(name, value, smoothing_hint=False)
        trainer.storage.request_write()


@contextmanager
def evaluation_context(hook: HookBase, preserves_random_state: bool = True) -> Iterator[None]:
    """Protect the training state, and let signals interrupt. Call `secure_progress` first."""
    trainer = hook.trainer
    together = trainer.on_all_ranks(hook)
    with ExitStack() as stack:
        if preserves_random_state:
            stack.enter_context(preserved_random_state())
        for each in trainer.hooks:
            stack.enter_context(each.around_evaluation())
        if (model := getattr(trainer, "model", None)) is not None:
            stack.enter_context(preserved_modes(model))
            if together:
                stack.enter_context(strategy_of(model).evaluation(model))
            # Forward passes count as progress, since a user's evaluation loop reports none.
            if not isinstance(bare := unwrap_model(model), ScriptModule):  # it takes no hooks
                stack.enter_context(bare.register_forward_hook(lambda *_: report_progress()))
        if together:
            stack.enter_context(stop_signals.deferred(False))
        yield


def before_eval_only(
    hooks: Iterable[HookBase], model: nn.Module, trainer_state: Any, trusted: bool = False
) -> None:
    """Call that method of each hook, given a checkpoint's `trainer` entry or None."""
    for key, hook in by_key(hooks).items():
        if overrides(hook, "before_eval_only"):
            hook.before_eval_only(model, saved_hook_state(trainer_state, key, trusted, model))


def _flat_scalars(results: object) -> dict[str, float]:
    if not isinstance(results, Mapping):
        raise InputError(f"An evaluation must return a dict of numbers, not {results!r}.")
    numbers = {}
    for name, value in flatten_results_dict(results).items():
        try:
            numbers[name] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"The evaluation's {name} is {value!r}, not a number.") from None
    return numbers
