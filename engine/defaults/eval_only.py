"""Loading a model in order to score it."""

import logging
from collections.abc import Callable
from typing import Any

from torch import nn

from engine.checkpoint import DetectionCheckpointer
from engine.checkpoint.devices import DEVICES_KEY, restore_devices
from engine.checkpoint.plain import from_plain
from engine.checkpoint.recovery import find_checkpoint
from engine.config import CfgNode
from engine.loop.hook_base import HookBase
from engine.loop.hook_runner import keyed
from engine.modeling.build import model_class
from engine.utils import InputError
from engine.utils.devices import device_of

from .wiring import configured_hooks

logger = logging.getLogger(__name__)


def load_for_evaluation(
    cfg: CfgNode, resume: bool, prepare_model: Callable[[CfgNode], nn.Module]
) -> tuple[CfgNode, nn.Module]:
    """The model with all of its weights loaded, and the config as the checkpoint completes it."""
    if not cfg.DATASETS.TEST:
        raise InputError("There is nothing to evaluate: DATASETS.TEST is empty.")
    found = find_checkpoint(cfg.OUTPUT_DIR if resume else "", cfg.MODEL.WEIGHTS)
    if found is None:
        raise InputError(
            "There are no weights to evaluate. Add MODEL.WEIGHTS path/to/model_final.pth, or "
            f"--resume to take the latest checkpoint in OUTPUT_DIR ({cfg.OUTPUT_DIR})."
        )
    source, content = found
    if configure := getattr(model_class(cfg), "configure_from_checkpoint", None):
        cfg = cfg.clone()
        cfg.defrost()
        configure(cfg, from_plain(content.get("metadata", {}), source.trusted))
        cfg.freeze()
    model = prepare_model(cfg)
    checkpointer = DetectionCheckpointer(model)
    weights = {key: content[key] for key in ("model", DEVICES_KEY) if key in content}
    checkpointer.restore(source, weights, [], strict=True)
    when = f" (iteration {content['iteration']})" if "iteration" in content else ""
    logger.info("Evaluating the weights in %s%s", source.path, when)

    for key, hook in keyed(configured_hooks(cfg, model, checkpointer)).items():
        if type(hook).before_eval_only is not HookBase.before_eval_only:
            hook.before_eval_only(model, _hook_state(content, key, source.trusted, model))
    return cfg, model


def _hook_state(content: dict[str, Any], key: str, trusted: bool, model: nn.Module) -> Any:
    trainer = content.get("trainer", {})
    if "ranks" not in trainer:
        return None
    name, of_rank_0 = f"hooks/{key}", trainer["ranks"][0]
    state = from_plain(trainer["hooks"].get(key) or of_rank_0.get(name), trusted)
    devices = of_rank_0.get("devices", {}) | trainer.get("devices", {})
    return restore_devices(name, state, devices, device_of(model))
