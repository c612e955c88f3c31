"""Which tensors torch's optimizers, their fused kernels and its gradient scaler can update."""

import logging
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn, optim
from torch.nn.parameter import is_lazy

from engine import comm
from engine.parallel.optimizer_state import local_optimizer, parameters_of, unfuse
from engine.parallel.shards import local_part
from engine.parallel.wrappers import named_parameters
from engine.utils import InputError
from engine.utils.layouts import is_dense, is_strided, strides_of

logger = logging.getLogger(__name__)

_TAKE_SPARSE = (optim.SGD, optim.Adagrad, optim.SparseAdam, optim.LBFGS)
_REFUSE_COMPLEX = ("Adafactor", "SparseAdam", "Muon")


def is_fused_by_default(parameters: Iterable[torch.Tensor]) -> bool:
    """Return whether the default optimizer of `parameters` uses a fused kernel."""
    return all(
        fits_fused_kernel(p) and (p.is_cuda or (p.is_cpu and p.dtype == torch.float32))
        for p in parameters
        if not p.is_meta
    )


def fits_fused_kernel(parameter: torch.Tensor, *others: torch.Tensor) -> bool:
    """Return whether a fused kernel updates `parameter` rightly, given its gradient and state.

    On the CPU it goes through their memory without a look at the strides, and raises no error.
    """
    if is_lazy(parameter) or not parameter.is_floating_point():
        return parameter.is_floating_point()
    tensors = [local_part(each) for each in (parameter, *others) if each.shape == parameter.shape]
    return all(map(is_dense, tensors)) and len(set(map(strides_of, tensors))) == 1


def _kernel_is_faulty(optimizer: optim.Optimizer, parameter: torch.Tensor) -> bool:
    """Before torch 2.14, fused SGD on the CPU skips most elements of a half-precision parameter."""
    is_half_on_cpu = parameter.is_cpu and parameter.dtype in (torch.float16, torch.bfloat16)
    return is_half_on_cpu and isinstance(optimizer, optim.SGD) and torch.__version__ < "2.14"


class GradientCheck:
    """Checks each parameter's first gradient, since only that shows whether it is sparse."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # For each optimizer, its number of groups and the parameters that had no gradient so far.
        self._waiting: WeakKeyDictionary[optim.Optimizer, tuple[int, list[torch.Tensor]]]
        self._waiting = WeakKeyDictionary()

    def before_update(self, optimizer: optim.Optimizer) -> None:
        """Refuse a gradient that `optimizer` cannot take, or turn off its fused kernel."""
        groups, waiting = self._waiting.get(optimizer, (0, []))
        if groups != len(optimizer.param_groups):
            waiting = parameters_of(optimizer)
        elif not waiting or all(parameter.grad is None for parameter in waiting):
            return
        arrived = {parameter for parameter in waiting if parameter.grad is not None}
        for group in optimizer.param_groups:
            for parameter in filter(arrived.__contains__, group["params"]):
                self._check(optimizer, group, parameter)
        waiting = [parameter for parameter in waiting if parameter not in arrived]
        self._waiting[optimizer] = len(optimizer.param_groups), waiting

    def _check(self, optimizer: optim.Optimizer, group: dict[str, Any], parameter: Any) -> None:
        local = local_optimizer(optimizer)
        if isinstance(local, optim.SparseAdam) and self._was_made_dense(parameter):
            local.register_step_pre_hook(lambda *_: _make_sparse(parameter))
        elif problem := _problem(local, group, parameter):
            raise InputError(f"{name_of(parameter, self._model)} {problem}")
        if any(each.get("fused") for each in optimizer.param_groups):
            state = [v for v in optimizer.state.get(parameter, {}).values() if torch.is_tensor(v)]
            fits = fits_fused_kernel(parameter, parameter.grad, *state)
            if not fits or _kernel_is_faulty(local, parameter):
                unfuse(optimizer)
                logger.info(
                    "The optimizer is not fused, because of %s.", name_of(parameter, self._model)
                )

    def _was_made_dense(self, parameter: Any) -> bool:
        """A strategy may average an embedding's gradient as a dense tensor."""
        tables = (m for m in self._model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
        is_averaged = comm.get_world_size() > 1 and not parameter.grad.is_sparse
        return is_averaged and any(table.weight is parameter for table in tables)

    def explain_unscaling(self, optimizer: optim.Optimizer) -> None:
        """Call this when the gradient scaler has failed. Raises if a gradient's type is why."""
        for parameter in parameters_of(optimizer):
            if parameter.grad is not None and not _can_unscale(parameter.grad):
                raise InputError(
                    f"{name_of(parameter, self._model)} is of {parameter.dtype}, which "
                    "float16's loss scaling does not support. Set SOLVER.AMP.DTYPE bfloat16."
                ) from None


def name_of(parameter: torch.Tensor, model: nn.Module | None) -> str:
    """Return what a message calls `parameter`."""
    named = {} if model is None else named_parameters(model)
    names = (name for name, each in named.items() if each is parameter)
    return next(names, f"The parameter of shape {list(parameter.shape)}")


def _problem(optimizer: optim.Optimizer, group: dict[str, Any], parameter: Any) -> str:
    kind = type(optimizer)
    if not getattr(kind, "step", kind).__module__.startswith(("torch.optim.", "engine.")):
        return ""  # what another library's optimizer takes is unknown
    name = kind.__name__
    if "member" in group:  # Muon's groups have no betas, and those of the AdamW beside it do
        name = "AdamW" if "betas" in group else "Muon"
    if parameter.grad.is_sparse and not isinstance(optimizer, _TAKE_SPARSE):
        return (
            f"has sparse gradients, which {name} does not support. Set SOLVER.OPTIMIZER to SGD or "
            "Adagrad, or build the embedding with sparse=False."
        )
    if parameter.grad.is_sparse and not parameter.is_sparse and group.get("weight_decay"):
        return (
            "has sparse gradients, which do not support weight decay. Set SOLVER.WEIGHT_DECAY 0, "
            "or give it WEIGHT_DECAY 0 in SOLVER.PARAM_GROUPS."
        )
    if isinstance(optimizer, optim.SparseAdam) and not parameter.grad.is_sparse:
        return "has dense gradients, which SparseAdam does not support. Change SOLVER.OPTIMIZER."
    if parameter.is_complex() and name in _REFUSE_COMPLEX:
        return f"is complex, which {name} does not support. Change SOLVER.OPTIMIZER."
    if name in ("Adafactor", "Muon") and not parameter.numel():
        return f"is empty, which {name} does not support. Freeze it, or change SOLVER.OPTIMIZER."
    if name == "LBFGS" and is_strided(parameter.grad) and not parameter.grad.is_contiguous():
        return "is not contiguous, which L-BFGS does not support. Change SOLVER.OPTIMIZER."
    return ""


def _make_sparse(parameter: Any) -> None:
    if parameter.grad is not None and not parameter.grad.is_sparse:
        parameter.grad = parameter.grad.to_sparse(1)


def _can_unscale(gradient: torch.Tensor) -> bool:
    wide = gradient.dtype in (torch.float32, torch.float64)
    return wide or (gradient.is_cpu and gradient.dtype == torch.bfloat16)
