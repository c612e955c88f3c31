"""Loads a model for `--eval-only`."""

import logging
from collections.abc import Callable

from torch import nn

from engine.checkpoint import DetectionCheckpointer
from engine.checkpoint.checkpointer import WEIGHT_KEYS
from engine.checkpoint.serialization import from_plain
from engine.checkpoint.sources import find_checkpoint
from engine.config import CfgNode
from engine.hooks import before_eval_only
from engine.modeling.build import model_class
from engine.protocols import ConfiguresFromCheckpoint, implements
from engine.utils import InputError
from engine.utils.urls import redact_urls

from .build import configured_hooks

logger = logging.getLogger(__name__)


def load_for_evaluation(
    cfg: CfgNode, resume: bool, prepare_model: Callable[[CfgNode], nn.Module]
) -> tuple[CfgNode, nn.Module]:
    """Return the config, completed from the checkpoint, and the model with all weights loaded."""
    if not cfg.DATASETS.TEST:
        raise InputError("There is nothing to evaluate: DATASETS.TEST is empty.")
    found = find_checkpoint(cfg.OUTPUT_DIR if resume else "", cfg.MODEL.WEIGHTS)
    if found is None:
        raise InputError(
            "There are no weights to evaluate. Add MODEL.WEIGHTS path/to/model_final.pth, or "
            f"--resume to take the latest checkpoint in OUTPUT_DIR ({cfg.OUTPUT_DIR})."
        )
    source, content = found
    if implements(kind := model_class(cfg), ConfiguresFromCheckpoint):
        cfg = cfg.clone()
        cfg.defrost()
        kind.configure_from_checkpoint(cfg, from_plain(content.get("metadata", {}), source.trusted))
        cfg.freeze()
    model = prepare_model(cfg)
    checkpointer = DetectionCheckpointer(model)
    weights = {key: content[key] for key in WEIGHT_KEYS if key in content}
    checkpointer.load_left_out(content, cfg.MODEL.WEIGHTS)
    checkpointer.restore(source, weights, [], strict=True)
    when = f" (iteration {content['iteration']})" if "iteration" in content else ""
    logger.info("Evaluating the weights in %s%s", redact_urls(source.path), when)

    hooks = configured_hooks(cfg, model, checkpointer)
    before_eval_only(hooks, model, content.get("trainer"), source.trusted)
    return cfg, model
