"""Applies settings from files, overrides and other configs to a config."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ..utils import InputError
from .files import BASE_KEY
from .imports import import_user_modules
from .literals import NULLS, Bare, parse_collection
from .overrides import Dotted, nest
from .unknown_keys import UnknownKeyError, explain_section, explain_unknown
from .values import coerce, key_like
from .yaml_format import Section

if TYPE_CHECKING:
    from .node import CfgNode


def merge(cfg: "CfgNode", layers: Sequence[Mapping[Any, Any]]) -> None:
    """Apply each layer of nested settings in turn. As in yacs, being frozen does not stop it."""
    imports = [layer["IMPORTS"] for layer in layers if "IMPORTS" in layer]
    merger = _Merger(cfg, imports[-1] if imports else cfg.get("IMPORTS", ()))
    for layer in layers:
        merger.merge_section(cfg, layer, cfg._prefix or "", place="")


class _Merger:
    def __init__(self, root: "CfgNode", imports: Any) -> None:
        self.root = root
        self.imports = imports

    def merge_section(self, node: "CfgNode", settings: Any, path: str, place: str) -> None:
        for name, value in settings.items():
            here = settings.places[name] if isinstance(settings, Section) else place
            if "." in str(name) and name not in node and not node.is_new_allowed():
                self.merge_section(node, nest(str(name), value), path, here)
                continue
            if not self._admits(node, name, f"{path}{name}", here):
                continue
            with _blaming(here):
                inner = self._set(node, name, value, f"{path}{name}")
            if inner:
                self.merge_section(node[name], inner, f"{path}{name}.", here)

    def _admits(self, node: "CfgNode", name: Any, dotted: str, place: str) -> bool:
        """Whether to set `name`: False if it is deprecated, and an error if it is unknown."""
        if self.root.key_is_deprecated(dotted):
            return False
        if self.root.key_is_renamed(dotted):
            self.root.raise_key_rename_error(dotted)
        open_to_it = node.is_new_allowed() or str(name).startswith("COMPUTED_")
        if name != BASE_KEY and (node._has(name) or open_to_it):
            return True
        if self.root._prefix == "":  # the user's own modules may define it
            with _blaming(place):
                names = self.root._checked("IMPORTS", self.imports)
            import_user_modules(names)
            if node._has(name):
                return True
        with _blaming(place):
            if name == BASE_KEY:
                raise InputError(f"{BASE_KEY} works only at the top level of a config file.")
            raise UnknownKeyError(explain_unknown(dotted, self.root, self.root._prefix))

    def _set(self, node: "CfgNode", name: Any, value: Any, dotted: str) -> Mapping | None:
        """Store a value. For a section, return the settings that remain to be merged into it."""
        typed = node._is_defined(name) or not node.is_new_allowed()
        if isinstance(node.get(name), Mapping):
            inner = parse_collection(value) if isinstance(value, Bare) else value
            if isinstance(inner, Mapping):
                return inner
            if typed and (value is None or (isinstance(value, Bare) and value in NULLS)):
                return None  # a section whose keys are all commented out
            if typed:
                raise InputError(explain_section(dotted, value))
        elif isinstance(value, Dotted) and node.get(name) is not None:
            raise InputError(f"{dotted} is not a section, so it has no keys. Set it as a whole.")
        if typed and name in node and not node._is_defined(name):
            value = coerce(key_like(dotted, node[name]), value)
        node[name] = value
        return None


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    """Put the file and line, if there is one, before the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        if not place:
            raise
        raise type(error)(f"{place}: {error}") from None
