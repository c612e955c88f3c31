"""Safe YAML in and out. Reading keeps each key's line, and leaves bare text for its key to read."""

import json
import re
from collections.abc import Mapping
from typing import Any

import yaml

from ..utils import InputError
from .literals import Bare, interpret, parse_name, split_outside_brackets

_BARE_TAG = "!bare"
_STANDARD = "tag:yaml.org,2002:"
_QUOTED_WINDOWS_PATH = re.compile(r'"((?:[A-Za-z]:|\.\.?)\\(?!\\)[^"\n]*)"')
# What surrounds a line's key, where text copied from a web page often has no-break spaces.
_LAYOUT = re.compile(r"(?m)^[- \xa0]*([\w.]+[ \xa0]*:[ \xa0]*)?")
_CURES = {
    "'`'": "Remove the Markdown code fence.",
    "'\\t'": "YAML does not allow a tab here. Indent with spaces.",
    "escape": "In double quotes a backslash starts an escape. Use single quotes.",
    "mapping values": "Check the indentation, and put text that contains ': ' in quotes.",
    "alias": "Put text that starts with * in quotes.",
    "single document": "Remove the second '---'.",
}


class Section(dict):
    """A mapping that knows where each of its keys was written."""

    def __init__(self) -> None:
        super().__init__()
        self.places: dict[Any, str] = {}


def parse_yaml(text: str, source: str) -> Section:
    """The settings in `text`, which messages call `source`."""
    try:
        settings = _Loader(text, source).get_single_data()
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain(error, source)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InputError(
            f"{source}, line {line}: character {error.character:#x} cannot be in a YAML file. "
            "Check that this is the config, saved as UTF-8 text."
        ) from None
    if settings is not None and not isinstance(settings, Section):
        raise InputError(
            f"{source}, line 1: a config is made of `KEY: value` lines, with a space after each "
            f"colon, but this reads as {str(settings)[:60]!r}."
        )
    return settings or Section()


def dump_yaml(settings: Mapping[str, Any], **options: Any) -> str:
    """YAML that both `parse_yaml` and `yaml.safe_load` read back as `settings`."""
    return yaml.dump(settings, Dumper=_Dumper, **{"sort_keys": False, **options})


def _explain(error: yaml.MarkedYAMLError, source: str) -> str:
    cause = ", ".join(filter(None, (error.context, error.problem)))
    marks = [mark.line + 1 for mark in (error.context_mark, error.problem_mark) if mark]
    # An unclosed quote or bracket is noticed far from where it was opened.
    line = marks[-1] if "block" in cause or "document" in cause else marks[0]
    cures = (cure for symptom, cure in _CURES.items() if symptom in cause)
    cure = next(cures, "Check the indentation, quotes and brackets there.")
    return f"{source}, line {line}: this is not valid YAML ({cause}). {cure}"


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str, source: str) -> None:
        super().__init__(_LAYOUT.sub(lambda found: found[0].replace("\xa0", " "), text))
        self.source = source

    def place(self, node: yaml.Node) -> str:
        return f"{self.source}, line {node.start_mark.line + 1}"

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        if kind is yaml.ScalarNode and implicit[0] and value not in ("", "<<"):
            return _BARE_TAG
        return super().resolve(kind, value, implicit)

    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        """Keep the backslashes of a Windows path, in which YAML would see tabs and newlines."""
        path = _QUOTED_WINDOWS_PATH.match(self.buffer, self.pointer)
        start = self.get_mark()
        if path:
            self.forward(len(path[0]))
            return yaml.ScalarToken(path[1], False, start, self.get_mark(), style)
        try:
            return super().scan_flow_scalar(style)
        except (ValueError, OverflowError):  # from \U and eight digits that are no character
            raise yaml.MarkedYAMLError(problem="found a bad escape", problem_mark=start) from None

    def construct_bare(self, node: yaml.ScalarNode) -> Bare:
        return Bare(node.value)

    def construct_list(self, node: Any) -> list:
        items = self.construct_sequence(node)
        self._refuse_split_tuples(node, node.value)
        return items

    def construct_tuple(self, node: Any) -> tuple:
        return tuple(self.construct_list(node))

    def construct_section(self, node: Any) -> Section:
        if not isinstance(node, yaml.MappingNode):
            self.refuse_tag(node)
        self._refuse_split_tuples(node, [value for _, value in node.value])
        self._refuse_repeated_keys(node)
        self.flatten_mapping(node)
        section = Section()
        for name_node, value_node in node.value:
            name = parse_name(self.construct_object(name_node))
            section[name] = self.construct_object(value_node)
            section.places[name] = self.place(name_node)
        return section

    def refuse_tag(self, node: yaml.Node) -> None:
        raise InputError(
            f"{self.place(node)}: the tag {node.tag.replace(_STANDARD, '!!')} is not allowed, "
            "because a config holds only plain values. Write out the value itself."
        )

    def _refuse_repeated_keys(self, node: yaml.MappingNode) -> None:
        lines: dict[Any, int] = {}
        for name_node, _ in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise InputError(
                    f"{self.place(name_node)}: a key must be a name, not a collection."
                )
            name = parse_name(Bare(name_node.value)) if not name_node.style else name_node.value
            if name in lines:
                raise InputError(
                    f"{self.place(name_node)}: {name} appears twice (first on line {lines[name]}), "
                    "and the second would replace the first. Join them into one."
                )
            lines[name] = name_node.start_mark.line + 1

    def _refuse_split_tuples(self, node: yaml.CollectionNode, children: list[yaml.Node]) -> None:
        for child in children:
            opens = node.flow_style and child.tag == _BARE_TAG and child.value.startswith("(")
            if opens and split_outside_brackets(child.value, ",") is None:
                raise InputError(
                    f"{self.place(child)}: inside [...] or {{...}}, YAML cuts {child.value}, ...) "
                    "at its comma. Use square brackets in place of the round ones."
                )


_Loader.yaml_constructors = {
    **{
        _STANDARD + name: yaml.SafeLoader.yaml_constructors[_STANDARD + name]
        for name in ("null", "str")
    },
    **{_STANDARD + name: _Loader.construct_bare for name in ("bool", "int", "float")},
    _BARE_TAG: _Loader.construct_bare,
    _STANDARD + "seq": _Loader.construct_list,
    _STANDARD + "python/tuple": _Loader.construct_tuple,
    _STANDARD + "map": _Loader.construct_section,
    None: _Loader.refuse_tag,
}


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        """Escape the first character too, where another escape would look like a Windows path."""
        quoted = json.dumps(text)
        if not _QUOTED_WINDOWS_PATH.match(quoted):
            return super().write_double_quoted(text, split)
        escaped = "".join(
            c if c.isascii() and c.isalnum() else f"\\U{ord(c):08X}" for c in text[1:]
        )
        self.write_indicator(f'"\\x{ord(text[0]):02X}{escaped}"', True)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        misleading = interpret(Bare(text)) != text
        return self.represent_scalar(_STANDARD + "str", text, "'" if misleading else None)


_Dumper.add_representer(str, _Dumper.represent_text)
