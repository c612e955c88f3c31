"""Loading parameters that have several names."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from engine.parallel.wrappers import named_parameters

logger = logging.getLogger(__name__)


def names_with_values(model: nn.Module, found: Mapping[str, Any]) -> set[str]:
    """Return all names of the parameters in `found`, since safetensors stores a tied one once."""
    parameters = named_parameters(model)
    loaded = {parameters[name] for name in found if name in parameters}
    return {name for name, parameter in parameters.items() if parameter in loaded}


def warn_if_untied(model: nn.Module, found: Mapping[str, Any]) -> None:
    """Warn if `found` has several values for one parameter, of which torch keeps the last."""
    earlier: dict[nn.Parameter, str] = {}
    for name, parameter in named_parameters(model).items():
        if type(value := found.get(name)) is torch.Tensor:
            other = earlier.get(parameter)
            if other and not (value.is_set_to(found[other]) or value.equal(found[other])):
                logger.warning(
                    "%s and %s are tied in the model, but differ in the file. Both get the latter.",
                    *(other, name),
                )
            earlier[parameter] = name
