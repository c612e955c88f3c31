"""Putting a file's weights into a model, and saying what did not fit."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from engine.parallel import Strategy
from engine.parallel.wrappers import plain_name
from engine.utils import InputError

from .matching import match_weights
from .plain import from_plain
from .sources import Source

logger = logging.getLogger(__name__)


def load_weights(
    model: nn.Module,
    strategy: Strategy,
    source: Source,
    content: dict[str, Any],
    strict: bool,
    exact: bool,
) -> None:
    """Load the weights in `content` that fit `model`.

    Args:
        strict: refuse a file that lacks some of the model's weights.
        exact: also refuse one that has more, as a resume must.
    """
    shapes = strategy.model_shapes(model)
    if not shapes and not content["model"]:
        return
    by_suffix = source.matching_heuristics or content.get("matching_heuristics") is True
    match = match_weights(shapes, content["model"], by_suffix=by_suffix, source=source.path)
    match = replace(match, missing=_untied(model, match.missing, match.state))
    if (strict and (match.missing or match.wrong_shape)) or (exact and match.unexpected):
        raise InputError(
            f"{source.path} holds another model than the config describes.\n{match.table()}\n"
            "Use the config of that run or, to train on from the weights that fit, start a new "
            "run with MODEL.WEIGHTS."
        )
    state = match.state
    for key in [key for key in state if not isinstance(state[key], torch.Tensor)]:
        state[key] = from_plain(state[key], source.trusted)
    strategy.load_model_state(model, state)
    logger.info("Loaded %d of %d weights from %s", len(state), len(shapes), source.path)
    if table := match.table():
        logger.warning("These did not load:\n%s", table)


def _untied(model: nn.Module, missing: list[str], found: dict[str, Any]) -> list[str]:
    """Those of `missing` that no loaded weight stands in for: safetensors stores each once."""
    named = model.named_parameters(remove_duplicate=False)
    identities = {plain_name(model, name): id(parameter) for name, parameter in named}
    loaded = {identities[name] for name in found if name in identities}
    return [name for name in missing if identities.get(name) not in loaded]
