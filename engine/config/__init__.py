"""The config: key definitions, YAML files, command-line overrides and `CfgNode`."""

from . import schema as schema
from .configurable import configurable
from .differences import differences as differences
from .differences import flatten as flatten
from .files import read_saved_config as read_saved_config
from .imports import import_user_modules as import_user_modules
from .keys import define_key, define_section
from .node import CfgNode, get_cfg
from .yaml_format import parse_yaml

__all__ = ["CfgNode", "configurable", "define_key", "define_section", "get_cfg", "parse_yaml"]
