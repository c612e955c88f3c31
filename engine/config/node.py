"""`CfgNode`, which is fvcore's config tree with checked values, and merging into it."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from fvcore.common import config

from ..utils import InputError
from ..utils.registry import load_tasks
from .differences import same_value
from .files import BASE_KEY, read_layers
from .imports import import_user_modules
from .keys import KEYS, is_section, names_under
from .limits import ConfigSize
from .literals import NULLS, Unquoted, infer_types, parse_collection
from .overrides import DottedKey, nest, parse_overrides
from .unknown_keys import UnknownKeyError, explain_section, explain_unknown, find_intended_key
from .values import coerce, key_like, to_plain
from .yaml_format import LocatedDict, dump_yaml, errors_at, parse_yaml


class CfgNode(config.CfgNode):
    """A tree of settings, read and written as attributes.

    In a tree from `get_cfg`, the value of a defined key is converted and checked whenever it is
    set. Assignment adds a new key unless it looks like a typo. Merging adds keys only in
    free-form sections. A list equals a tuple when two configs are compared.
    """

    # This node's path in a tree from `get_cfg`, such as "SOLVER."; None in any other tree.
    _prefix: str | None = None

    def __init__(
        self,
        init_dict: Mapping[Any, Any] | None = None,
        key_list: list[str] | None = None,
        new_allowed: bool = False,
    ) -> None:
        super().__init__(key_list=key_list, new_allowed=new_allowed)
        self.update(to_plain("A config", init_dict or {}))

    def merge_from_file(self, cfg_filename: str | os.PathLike, allow_unsafe: bool = True) -> None:
        """Apply a YAML file (a path, a URL or an installed config) on top of its `_BASE_` files.

        `allow_unsafe` has no effect: YAML tags never run code.
        """
        _merge(self, read_layers(cfg_filename))

    def merge_from_list(self, cfg_list: Iterable[Any]) -> None:
        """Apply overrides, in any mix of `KEY VALUE` and `KEY=VALUE`, from left to right."""
        _merge(self, parse_overrides(cfg_list or ()))

    def merge_from_other_cfg(self, cfg_other: Mapping[str, Any]) -> None:
        """Apply another config, or any nested mapping."""
        _merge(self, [_to_dict(cfg_other, alphabetical=False)])

    def dump(self, **kwargs: Any) -> str:
        """Return YAML that loads back to an equal config. `kwargs` go to `yaml.dump`."""
        return dump_yaml(_to_dict(self, kwargs.pop("sort_keys", False)), **kwargs)

    @classmethod
    def load_yaml_with_base(cls, filename: str, allow_unsafe: bool = False) -> dict[str, Any]:
        """Return a file's settings merged over its bases, as plain dicts without defaults."""
        merged: dict[str, Any] = {}
        for layer in read_layers(filename):
            _overlay(merged, infer_types(layer))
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
                self._reject_typo(name)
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
        if self._prefix is not None:  # a new process needs the tasks' keys to check assignments
            load_tasks()

    def _dotted(self, name: Any) -> str:
        return f"{self._prefix or ''}{name}"

    def _is_defined(self, name: Any) -> bool:
        dotted = self._dotted(name)
        direct = self._prefix is not None and "." not in str(name)
        return direct and (dotted in KEYS or is_section(dotted))

    def _has(self, name: Any) -> bool:
        """Return whether `name` exists. A key defined after `get_cfg` is added on first use."""
        if name not in self and self._is_defined(name):
            key = KEYS.get(self._dotted(name))
            super().__setitem__(name, self._checked(name, key.default_value() if key else {}))
        return name in self

    def _checked(self, name: Any, value: Any) -> Any:
        """Return `value` converted for the key `name`. Raises `InputError` if it is invalid."""
        dotted, defined = self._dotted(name), self._is_defined(name)
        if defined and not is_section(dotted):
            return coerce(KEYS[dotted], value)
        if not isinstance(value, CfgNode):
            value = infer_types(to_plain(dotted, value))
        if isinstance(value, Mapping):
            return self._make_child(name, value)
        if defined:
            raise InputError(explain_section(dotted, value))
        return value

    def _make_child(self, name: Any, section: Mapping[Any, Any]) -> "CfgNode":
        if isinstance(section, CfgNode):
            child = section
        else:
            child = type(self)(section, new_allowed=self.is_new_allowed())
            child._immutable(self.is_frozen())
        if self._prefix is not None and child._prefix != f"{self._dotted(name)}.":
            child._bind(f"{self._dotted(name)}.")
        return child

    def _bind(self, prefix: str) -> None:
        """Give this node the path `prefix`, and add the keys that are defined there."""
        self.__dict__["_prefix"] = prefix
        if any(key.free_form and prefix.startswith(f"{key.name}.") for key in KEYS.values()):
            self.set_new_allowed(True)
        for name, value in list(self.items()):
            super().__setitem__(name, self._checked(name, value))
        for name in names_under(prefix):
            self._has(name)

    def _reject_typo(self, name: str) -> None:
        if intended := find_intended_key(self._prefix, name, self):
            raise UnknownKeyError(
                f"unknown key {self._dotted(name)}. Did you mean {intended}? "
                f"To add it as a new key, assign it with [{name!r}] in place of .{name}."
            )


def get_cfg() -> CfgNode:
    """Return a new config with the default of every defined key."""
    load_tasks()
    cfg = CfgNode()
    cfg._bind("")
    return cfg


@contextmanager
def thawed(cfg: Any) -> Iterator[None]:
    """Allow changes to `cfg` in the block, even if it is frozen."""
    frozen = cfg.is_frozen()
    cfg.defrost()
    yield
    if frozen:
        cfg.freeze()


def _merge(root: CfgNode, layers: Sequence[Mapping[Any, Any]]) -> None:
    """Apply each layer of nested settings in turn. As in yacs, a frozen config can be merged."""
    imports = next((x["IMPORTS"] for x in (*reversed(layers), root) if "IMPORTS" in x), ())

    def merge_section(node: CfgNode, settings: Any, path: str, outer_location: str) -> None:
        for name, value in settings.items():
            dotted = f"{path}{name}"
            is_located = isinstance(settings, LocatedDict)
            location = settings.locations[name] if is_located else outer_location
            if "." in str(name) and name not in node and not node.is_new_allowed():
                with errors_at(location):
                    nested = nest(str(name), value)
                merge_section(node, nested, path, location)
            elif not root.key_is_deprecated(dotted):
                check_key(node, name, dotted, location)
                with errors_at(location):
                    section = _merge_value(node, name, value, dotted)
                if section:
                    merge_section(node[name], section, f"{dotted}.", location)

    def check_key(node: CfgNode, name: Any, dotted: str, location: str) -> None:
        if root.key_is_renamed(dotted):
            root.raise_key_rename_error(dotted)
        may_add = node.is_new_allowed() or str(name).startswith("COMPUTED_")
        if name != BASE_KEY and (node._has(name) or may_add):
            return
        if root._prefix == "":  # the user's own modules may define it
            with errors_at(location):
                modules = root._checked("IMPORTS", imports)
            import_user_modules(modules)
            if node._has(name):
                return
        with errors_at(location):
            if name == BASE_KEY:
                raise InputError(f"{BASE_KEY} works only at the top level of a config file.")
            raise UnknownKeyError(explain_unknown(dotted, root, root._prefix))

    for layer in layers:
        merge_section(root, layer, root._prefix or "", "")
    # Layers, dotted keys and brackets add up, and the result must load again from config.yaml.
    with errors_at("The merged config"):
        ConfigSize().add_settings(root)


def _merge_value(node: CfgNode, name: Any, value: Any, dotted: str) -> Mapping | None:
    """Store `value`. If `name` is a section, return the settings to merge into it instead."""
    typed = node._is_defined(name) or not node.is_new_allowed()
    if isinstance(node.get(name), Mapping):
        section = parse_collection(value) if isinstance(value, Unquoted) else value
        if isinstance(section, Mapping):
            return section
        if typed and (value is None or (isinstance(value, Unquoted) and value in NULLS)):
            return None  # a section whose keys are all commented out
        if typed:
            raise InputError(explain_section(dotted, value))
    elif isinstance(value, DottedKey) and node.get(name) is not None:
        raise InputError(f"{dotted} is not a section, so it has no keys. Set it as a whole.")
    if typed and name in node and not node._is_defined(name):
        value = coerce(key_like(dotted, node[name]), value)
    node[name] = value
    return None


def _to_dict(node: Mapping[Any, Any], alphabetical: bool) -> dict[Any, Any]:
    """Convert to plain dicts. MAX_EPOCHS goes after MAX_ITER, which would otherwise clear it."""
    names = sorted(node, key=str) if alphabetical else list(node)
    if "MAX_ITER" in node and node.get("MAX_EPOCHS") and getattr(node, "_prefix", None):
        names.remove("MAX_EPOCHS")
        names.insert(names.index("MAX_ITER") + 1, "MAX_EPOCHS")
    return {
        name: _to_dict(node[name], alphabetical)
        if isinstance(node[name], Mapping)
        else to_plain(str(name), node[name])
        for name in names
    }


def _overlay(base: dict[str, Any], layer: dict[str, Any]) -> None:
    for name, value in layer.items():
        if isinstance(value, dict) and isinstance(base.get(name), dict):
            _overlay(base[name], value)
        else:
            base.pop(name, None)  # keys stay in the order in which they were last set
            base[name] = value
