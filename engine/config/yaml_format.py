"""Reads and writes config files, with subclasses of PyYAML's safe loader and dumper.

The loader records each key's line for error messages, and leaves unquoted scalars as text until
their key's type is known. `yaml.safe_load` and ruamel.yaml convert first, which would change
released behaviour: both turn `OUTPUT_DIR: 1.10` into 1.1.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import yaml

from ..utils import InputError
from .limits import ConfigSize
from .literals import Unquoted, infer_types, parse_name, split_outside_brackets

_UNQUOTED_TAG = "!unquoted"
_STANDARD = "tag:yaml.org,2002:"
# Version 0.1 accepted two forms that are not valid YAML, so they must still load: a Windows path
# in double quotes, and no-break spaces around a key, as in text copied from a web page.
_QUOTED_WINDOWS_PATH = re.compile(r'"((?:[A-Za-z]:|\.\.?)\\(?!\\)[^"\n]*)"')
_AROUND_KEY = re.compile(r"(?m)^[- \xa0]*([\w.]+[ \xa0]*:[ \xa0]*)?")
_FIXES = {
    "'`'": "Remove the Markdown code fence.",
    "'\\t'": "YAML does not allow a tab here. Indent with spaces.",
    "escape": "In double quotes a backslash starts an escape. Use single quotes.",
    "mapping values": "Check the indentation, and put text that contains ': ' in quotes.",
    "alias": "Put text that starts with * in quotes.",
    "single document": "Remove the second '---'.",
}


class LocatedDict(dict):
    """A dict that records the file and line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.locations: dict[Any, str] = {}


@contextmanager
def errors_at(location: str) -> Iterator[None]:
    """Put `location`, unless it is empty, before the message of an `InputError` in the block."""
    try:
        yield
    except InputError as error:
        if not location:
            raise
        raise type(error)(f"{location}: {error}") from None


def parse_yaml(text: str, source: str, size: ConfigSize | None = None) -> LocatedDict:
    """Parse a config. `source` names it in errors, and `size` has counted the files before it."""
    size = size or ConfigSize()
    with errors_at(source):
        size.add_file(text)
    try:
        settings = _Loader(text, source, size).get_single_data()
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain(error, source)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{source}, line {line}: character {error.character:#x} cannot be in a YAML file. "
            "Check that this is the config, saved as UTF-8 text."
        ) from None
    if settings is not None and not isinstance(settings, LocatedDict):
        raise InputError(
            f"{source}, line 1: a config is made of `KEY: value` lines, with a space after each "
            f"colon, but this reads as {str(settings)[:60]!r}."
        )
    return settings or LocatedDict()


def dump_yaml(settings: Mapping[str, Any], **options: Any) -> str:
    """Return YAML that both `parse_yaml` and `yaml.safe_load` read back as `settings`."""
    return yaml.dump(settings, Dumper=_Dumper, **{"sort_keys": False, **options})


def _explain(error: yaml.MarkedYAMLError, source: str) -> str:
    cause = ", ".join(filter(None, (error.context, error.problem)))
    marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
    # An unclosed quote or bracket is noticed far from where it was opened.
    line = marks[-1] if "block" in cause or "document" in cause else marks[0]
    fixes = (fix for symptom, fix in _FIXES.items() if symptom in cause)
    fix = next(fixes, "Check the indentation, quotes and brackets there.")
    return f"{source}, line {line}: this is not valid YAML ({cause}). {fix}"


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, source: str, size: ConfigSize) -> None:
        super().__init__(_AROUND_KEY.sub(lambda found: found[0].replace("\xa0", " "), text))
        self.source, self._size, self._depth = source, size, 0

    def location(self, node: Any) -> str:
        return f"{self.source}, line {node.start_mark.line + 1}"

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count each node before it is built. PyYAML limits neither nesting nor aliases."""
        event = self.peek_event()
        with errors_at(self.location(event)):
            if isinstance(event, yaml.AliasEvent) and event.anchor in self.anchors:
                self._count_copy(self.anchors[event.anchor], self._depth)
            else:
                self._size.add_value(self._depth, getattr(event, "value", ""))
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _count_copy(self, node: yaml.Node, depth: int) -> None:
        if node.end_mark is None:  # it is still being composed
            raise InputError("this alias is recursive: it is inside its own anchor. Remove it.")
        if isinstance(node, yaml.ScalarNode):
            self._size.add_settings(node.value, depth)
            return
        self._size.add_value(depth)
        for child in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
            self._count_copy(child, depth + 1)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0] and value not in ("", "<<"):
            return _UNQUOTED_TAG
        return super().resolve(kind, value, implicit)

    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        """Keep the backslashes of a Windows path, which YAML would read as escapes."""
        path = _QUOTED_WINDOWS_PATH.match(self.buffer, self.pointer)
        start = self.get_mark()
        if path:
            self.forward(len(path[0]))
            return yaml.ScalarToken(path[1], False, start, self.get_mark(), style)
        try:
            return super().scan_flow_scalar(style)
        except (ValueError, OverflowError):  # from \U and eight digits that are not a code point
            raise yaml.MarkedYAMLError(problem="found a bad escape", problem_mark=start) from None

    def construct_unquoted(self, node: yaml.ScalarNode) -> Unquoted:
        return Unquoted(node.value)

    def construct_list(self, node: Any) -> list:
        items = self.construct_sequence(node)
        self._reject_split_tuples(node, node.value)
        return items

    def construct_section(self, node: Any) -> LocatedDict:
        if not isinstance(node, yaml.MappingNode):
            self.reject_tag(node)
        self._reject_split_tuples(node, [value for _, value in node.value])
        self._reject_repeated_keys(node)
        self.flatten_mapping(node)
        section = LocatedDict()
        for name_node, value_node in node.value:
            name = parse_name(self.construct_object(name_node))
            section[name] = self.construct_object(value_node)
            section.locations[name] = self.location(name_node)
        return section

    def reject_tag(self, node: yaml.Node) -> None:
        raise InputError(
            f"{self.location(node)}: the tag {node.tag.replace(_STANDARD, '!!')} is not allowed, "
            "because a config holds only plain values. Write out the value itself."
        )

    def _reject_repeated_keys(self, node: yaml.MappingNode) -> None:
        lines: dict[Any, int] = {}
        for name_node, _ in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise InputError(
                    f"{self.location(name_node)}: a key must be a name, not a collection."
                )
            name = parse_name(Unquoted(name_node.value)) if not name_node.style else name_node.value
            if name in lines:
                raise InputError(
                    f"{self.location(name_node)}: {name} appears twice (first on line "
                    f"{lines[name]}), and the second would replace the first. Join them into one."
                )
            lines[name] = name_node.start_mark.line + 1

    def _reject_split_tuples(self, node: yaml.CollectionNode, children: list[yaml.Node]) -> None:
        for child in children:
            opens = node.flow_style and child.tag == _UNQUOTED_TAG and child.value.startswith("(")
            if opens:
                with errors_at(self.location(child)):
                    if split_outside_brackets(child.value, ",") is None:
                        raise InputError(
                            f"inside [...] or {{...}}, YAML splits {child.value}, ...) at its "
                            "comma. Use square brackets instead."
                        )


_Loader.yaml_constructors = {
    _STANDARD + "null": _Loader.construct_yaml_null,
    _STANDARD + "str": _Loader.construct_yaml_str,
    **{_STANDARD + name: _Loader.construct_unquoted for name in ("bool", "int", "float")},
    _UNQUOTED_TAG: _Loader.construct_unquoted,
    _STANDARD + "seq": _Loader.construct_list,
    _STANDARD + "python/tuple": lambda loader, node: tuple(loader.construct_list(node)),
    _STANDARD + "map": _Loader.construct_section,
    None: _Loader.reject_tag,
}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        """Escape the first character too if the escaped text would load as a Windows path."""
        quoted = json.dumps(text)
        if not _QUOTED_WINDOWS_PATH.match(quoted):
            return super().write_double_quoted(text, split)
        escaped = "".join(
            c if c.isascii() and c.isalnum() else f"\\U{ord(c):08X}" for c in text[1:]
        )
        self.write_indicator(f'"\\x{ord(text[0]):02X}{escaped}"', True)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Text in brackets is not parsed here, because it may be nested past the limit.
        needs_quotes = text.lstrip().startswith(tuple("([{")) or infer_types(Unquoted(text)) != text
        return self.represent_scalar(_STANDARD + "str", text, "'" if needs_quotes else None)


_Dumper.add_representer(str, _Dumper.represent_text)
