"""Builds the `Recovery` that a config describes."""

from engine.config import CfgNode

from .policies import Recovery


def build_recovery(cfg: CfgNode) -> Recovery:
    """Return the `Recovery` of the `RECOVERY` keys, which writes to `OUTPUT_DIR`."""
    return Recovery(cfg.OUTPUT_DIR, **{key.lower(): value for key, value in cfg.RECOVERY.items()})
