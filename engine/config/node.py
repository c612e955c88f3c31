"""`CfgNode`: fvcore's config tree, with values that are checked and errors that help."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from fvcore.common import config

from ..utils import InputError
from .differences import same_value
from .files import read_layers
from .keys import KEYS, SECTIONS, names_under
from .literals import interpret
from .merging import merge
from .overrides import parse_overrides
from .unknown_keys import UnknownKeyError, explain_section, explain_unknown, intended_key
from .values import coerce, storable
from .yaml_format import dump_yaml, parse_yaml


class CfgNode(config.CfgNode):
    """A tree of settings, read and written as attributes.

    In a tree from `get_cfg`, each value of a defined key is converted and checked, by whatever
    route it is set. Assignment adds a new key unless it looks like a typo; merging adds none,
    outside free-form sections. A list equals a tuple when two configs are compared.
    """

    # This node's place in a tree from `get_cfg`, such as "SOLVER."; None in any other tree.
    _prefix: str | None = None

    def __init__(
        self,
        init_dict: Mapping[Any, Any] | None = None,
        key_list: list[str] | None = None,
        new_allowed: bool = False,
    ) -> None:
        super().__init__(key_list=key_list, new_allowed=new_allowed)
        self.update(storable("A config", init_dict or {}))

    def merge_from_file(self, cfg_filename: str | os.PathLike, allow_unsafe: bool = True) -> None:
        """Apply a YAML file (a path, a URL or an installed config) on top of its `_BASE_` files.

        `allow_unsafe` has no effect: YAML tags never run code.
        """
        merge(self, read_layers(cfg_filename))

    def merge_from_list(self, cfg_list: Iterable[Any]) -> None:
        """Apply overrides, in any mix of `KEY VALUE` and `KEY=VALUE`, from left to right."""
        merge(self, parse_overrides(cfg_list or ()))

    def merge_from_other_cfg(self, cfg_other: Mapping[str, Any]) -> None:
        """Apply another config, or any nested mapping."""
        merge(self, [_in_order(cfg_other, alphabetical=False)])

    def dump(self, **kwargs: Any) -> str:
        """Plain YAML that loads back to an equal config. Takes `yaml.dump`'s options."""
        return dump_yaml(_in_order(self, kwargs.pop("sort_keys", False)), **kwargs)

    @classmethod
    def load_yaml_with_base(cls, filename: str, allow_unsafe: bool = False) -> dict[str, Any]:
        """A file's settings over those of its bases, as plain dicts, without any defaults."""
        merged: dict[str, Any] = {}
        for layer in read_layers(filename):
            _overlay(merged, interpret(layer))
        return merged

    @classmethod
    def _load_cfg_from_yaml_str(cls, str_obj: str) -> "CfgNode":
        return cls(parse_yaml(str_obj, "The config text"))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name not in self:
            raise AttributeError(name)  # copy, pickle and notebooks probe for such names
        return self[name]

    def __missing__(self, name: Any) -> Any:
        if not self._has(name):
            raise UnknownKeyError(explain_unknown(self._dotted(name), self, self._prefix))
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if not self.is_frozen():
            if not (self._has(name) or self.is_new_allowed() or isinstance(value, Mapping)):
                self._refuse_typo(name)
            value = self._checked(name, value)
        super().__setattr__(name, value)

    def __setitem__(self, name: Any, value: Any) -> None:
        super().__setitem__(name, self._checked(name, value))
        if self._prefix == "SOLVER." and name == "MAX_ITER":
            super().__setitem__("MAX_EPOCHS", 0.0)

    def update(self, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __eq__(self, other: object) -> bool:
        return same_value(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple:
        # The default would set the keys one by one, and MAX_ITER would then clear MAX_EPOCHS.
        return type(self), (), (dict(self), self.__dict__)

    def __setstate__(self, state: tuple[dict, dict]) -> None:
        dict.update(self, state[0])
        self.__dict__.update(state[1])

    def _dotted(self, name: Any) -> str:
        return f"{self._prefix or ''}{name}"

    def _is_defined(self, name: Any) -> bool:
        dotted = self._dotted(name)
        direct = self._prefix is not None and "." not in str(name)
        return direct and (dotted in KEYS or dotted in SECTIONS)

    def _has(self, name: Any) -> bool:
        """Whether `name` is here, after adding its default if it was defined since `get_cfg`."""
        if name not in self and self._is_defined(name):
            key = KEYS.get(self._dotted(name))
            super().__setitem__(name, self._checked(name, key.default_value() if key else {}))
        return name in self

    def _checked(self, name: Any, value: Any) -> Any:
        """`value` in the form in which this node stores it under `name`."""
        dotted, defined = self._dotted(name), self._is_defined(name)
        if defined and dotted not in SECTIONS:
            return coerce(KEYS[dotted], value)
        if not isinstance(value, CfgNode):
            value = interpret(storable(dotted, value))
        if isinstance(value, Mapping):
            return self._adopt(name, value)
        if defined:
            raise InputError(explain_section(dotted, value))
        return value

    def _adopt(self, name: Any, section: Mapping[Any, Any]) -> "CfgNode":
        if isinstance(section, CfgNode):
            child = section
        else:
            child = type(self)(section, new_allowed=self.is_new_allowed())
            child._immutable(self.is_frozen())
        if self._prefix is not None and child._prefix != f"{self._dotted(name)}.":
            child._bind(f"{self._dotted(name)}.")
        return child

    def _bind(self, prefix: str) -> None:
        """Make this the node at `prefix` of a tree from `get_cfg`, with the keys defined there."""
        self.__dict__["_prefix"] = prefix
        if any(key.free_form and prefix.startswith(f"{key.name}.") for key in KEYS.values()):
            self.set_new_allowed(True)
        for name, value in list(self.items()):
            super().__setitem__(name, self._checked(name, value))
        for name in names_under(prefix):
            self._has(name)

    def _refuse_typo(self, name: str) -> None:
        if intended := intended_key(self._prefix, name, self):
            raise UnknownKeyError(
                f"unknown key {self._dotted(name)}. Did you mean {intended}? "
                f"To add it as a new key, assign it with [{name!r}] in place of .{name}."
            )


def get_cfg() -> CfgNode:
    """A new config that holds the default of every defined key."""
    cfg = CfgNode()
    cfg._bind("")
    return cfg


def _in_order(node: Mapping[Any, Any], alphabetical: bool) -> dict[Any, Any]:
    """`node` as plain dicts, with MAX_EPOCHS after MAX_ITER, which would otherwise clear it."""
    names = sorted(node, key=str) if alphabetical else list(node)
    if "MAX_ITER" in node and node.get("MAX_EPOCHS") and getattr(node, "_prefix", None):
        names.remove("MAX_EPOCHS")
        names.insert(names.index("MAX_ITER") + 1, "MAX_EPOCHS")
    return {
        name: _in_order(node[name], alphabetical)
        if isinstance(node[name], Mapping)
        else storable(str(name), node[name])
        for name in names
    }


def _overlay(base: dict[str, Any], layer: dict[str, Any]) -> None:
    for name, value in layer.items():
        if isinstance(value, dict) and isinstance(base.get(name), dict):
            _overlay(base[name], value)
        else:
            base.pop(name, None)  # keys stay in the order in which they were last set
            base[name] = value
