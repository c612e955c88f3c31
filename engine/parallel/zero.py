"""DDP with each parameter's optimizer state on one rank only."""

import warnings
from typing import Any

from torch import nn
from torch.optim import Optimizer

from engine.utils.layouts import is_dense, is_strided

from .ddp import DDPStrategy
from .optimizer_state import export_state, import_state, parameters_of, refuse_lbfgs

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # the package still uses TorchScript
    from torch.distributed.optim import ZeroRedundancyOptimizer


class _MixedTypeZeRO(ZeroRedundancyOptimizer):
    def _verify_same_dense_param_type(self) -> None:
        """Accept any types. One is needed only for buckets of parameters, which are not used."""


class ZeROStrategy(DDPStrategy):
    """Each rank updates its share of the parameters, and broadcasts them to the others."""

    name = "zero"
    sharded = True

    def spread(self, model: nn.Module) -> nn.Module:
        for parameter in model.parameters():
            if is_strided(parameter) and not is_dense(
                parameter
            ):  # a broadcast writes one block of memory
                parameter.data = parameter.data.contiguous()
        return super().spread(model)

    def distribute_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if isinstance(optimizer, ZeroRedundancyOptimizer):
            return optimizer
        refuse_lbfgs(optimizer, self.name)

        def reuse_optimizer(own_groups: list[dict[str, Any]], **_: Any) -> Optimizer:
            """Restrict `optimizer` to this rank's groups. A new one would lack its hooks."""
            optimizer.param_groups = own_groups
            for parameter in optimizer.state.keys() - set(parameters_of(optimizer)):
                del optimizer.state[parameter]
            return optimizer

        factory: Any = reuse_optimizer
        zero = _MixedTypeZeRO(optimizer.param_groups, factory, **optimizer.defaults)
        zero.state = optimizer.state
        return zero

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        return export_state(optimizer)

    def load_optimizer_state(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        import_state(optimizer, state)
