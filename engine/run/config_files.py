"""The files in which a run folder keeps the config."""

from collections.abc import Callable, Mapping
from typing import Any

import yaml

from engine.config import CfgNode, get_cfg
from engine.config.yaml_format import dump_yaml
from engine.utils.urls import redact_urls

OwnConfig = Callable[[CfgNode], str]
BESIDE_OWN_CONFIG = "hookline.yaml"


def redacted_dump(cfg: CfgNode) -> str:
    """Return `cfg.dump()` without the passwords and signatures of URLs."""
    if cfg == redact_urls(cfg):  # parsing the text again is slow
        return cfg.dump()
    return dump_yaml(redact_urls(yaml.safe_load(cfg.dump())))


def config_files(cfg: CfgNode, own_config: OwnConfig | None) -> dict[str, str]:
    """Return the text of each file by name. See `default_setup` for `own_config`."""
    if own_config is None:
        return {"config.yaml": redacted_dump(cfg)}
    changed = redacted_dump(CfgNode(_changes(cfg, get_cfg())))
    return {BESIDE_OWN_CONFIG: changed, "config.yaml": redact_urls(own_config(cfg))}


def _changes(settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: _changes(value, defaults.get(name, {})) if isinstance(value, Mapping) else value
        for name, value in settings.items()
        if value != defaults.get(name)
    }
