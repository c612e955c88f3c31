"""Describes the public surface of the imported `engine`, and compares two such descriptions.

A description is `{owner: {name: what it is}}`, where an owner is a module, a class, a registry,
a tool or the config. Classes are described from real instances, so it makes no difference whether
a member is inherited, set in `__init__` or a property.
"""

import argparse
import ast
import dataclasses
import enum
import importlib
import inspect
import re
import runpy
import sys
import tempfile
from collections.abc import MutableMapping
from pathlib import Path
from unittest import mock

import yaml
from torch import nn

import engine
from engine.config import get_cfg
from tests.release.instances import build_instances, returned_objects

TREE = Path(engine.__file__).parents[1]
# Subclasses that were written for Detectron2 use these.
PROTECTED = {"_data_loader_iter", "_hooks", "_write_metrics"}
OPERATORS = {
    f"__{name}__"
    for name in ("call", "contains", "enter", "exit", "getitem", "iter", "len", "next", "setitem")
}
# What a class inherits from these is listed. For torch and the built-ins, whose members change
# with their versions, only the base class is.
LISTED_PACKAGES = {"engine", "fvcore", "iopath", "yacs"}


def describe(folder, released=None):
    """Returns the description. `folder` takes the files that the instances write.

    The members of `released`, an earlier description, are also found if `__getattr__` or another
    package's class now provides them.
    """
    exported = {
        module.__name__: {name: getattr(module, name) for name in module.__all__}
        for module in public_modules()
    }
    classes = {v for names in exported.values() for v in names.values() if inspect.isclass(v)}
    instances = build_instances(folder)
    surface = {}
    for module, names in exported.items():
        surface[module] = {name: describe_export(value) for name, value in names.items()}
        for name, value in names.items():
            owner = f"{module}.{name}"
            known = (released or {}).get(owner, ())
            if isinstance(value, enum.EnumMeta):
                surface[owner] = describe_enum(value)
            elif inspect.isclass(value) and (known or not released):
                assert value in instances, f"Add a {name} to tests/release/instances.py."
                surface[owner] = describe_members(instances[value], classes, known)
            elif surface[module][name] == "object":
                surface[owner] = describe_members(value, classes, known)
                if name.endswith(("_REGISTRY", "Catalog")):
                    surface[f"{owner} entries"] = describe_entries(value)
    for expression, (value, names) in returned_objects().items():
        surface[expression] = {n: describe_member(value, n) for n in names if hasattr(value, n)}
    surface["config keys"] = dict(describe_keys(get_cfg()))
    surface["bundled configs"] = {
        path.relative_to(TREE / "configs").as_posix(): "file"
        for path in sorted(TREE.glob("configs/**/*.yaml"))
    }
    for tool in sorted(TREE.glob("tools/[!_]*.py")):
        surface[f"tools/{tool.name}"] = describe_flags(parser_of(tool))
    surface["console scripts"] = describe_scripts()
    return surface


def public_modules():
    for path in sorted(TREE.glob("engine/**/*.py")):
        if re.search(r"^__all__\b", path.read_text(encoding="utf-8"), re.MULTILINE):
            parts = path.relative_to(TREE).with_suffix("").parts
            yield importlib.import_module(".".join(parts).removesuffix(".__init__"))


def describe_export(value):
    if inspect.ismodule(value):
        return "module"
    if inspect.isclass(value):
        has_own_signature = not issubclass(value, (enum.Enum, Exception))
        return "class" + (signature(value) if has_own_signature else "")
    return "function" + signature(value) if inspect.isroutine(value) else "object"


def describe_enum(cls):
    methods = [name for name, value in vars(cls).items() if inspect.isroutine(value)]
    return {member.name: f"member = {member.value!r}" for member in cls} | {
        name: describe_member(next(iter(cls)), name) for name in methods if name[0] != "_"
    }


def describe_members(instance, public_classes, known):
    names = {name for name in known if hasattr(instance, name)}
    names.update(getattr(instance, "__dict__", ()))
    if isinstance(instance, nn.Module):
        names.update(name for name, _ in instance.named_children())
    members = {"MutableMapping": "base class"} if isinstance(instance, MutableMapping) else {}
    for cls in type(instance).__mro__[:-1]:
        package = cls.__module__.partition(".")[0]
        if package in LISTED_PACKAGES:
            names.update(vars(cls))
        is_foreign = package in {"builtins", "fvcore", "iopath", "torch"}
        if is_foreign or (cls in public_classes and cls is not type(instance)):
            members[f"{cls.__name__} of {package}"] = "base class"
    for name in sorted(names):
        if not name.startswith("_") or name in PROTECTED | OPERATORS:
            members[name] = describe_member(instance, name)
    return members


def describe_member(instance, name):
    if name in OPERATORS and name != "__call__":
        return "operator"
    value = getattr(instance, name)
    on_class = inspect.getattr_static(type(instance), name, None)
    if isinstance(on_class, (classmethod, staticmethod)):
        return "class method" + signature(value)
    if inspect.isfunction(on_class) or inspect.ismethod(value):
        return "method" + signature(value)
    if isinstance(on_class, (str, int, float)) and not dataclasses.is_dataclass(instance):
        return f"class attribute = {literal(on_class)}"
    try:
        setattr(instance, name, value)
    except AttributeError:
        return "read-only attribute"
    return "attribute"


def describe_entries(registry):
    names = registry.list() if hasattr(registry, "list") else [name for name, _ in registry]
    return dict.fromkeys(sorted(name for name in names if name.isidentifier()), "entry")


def describe_keys(node, prefix=""):
    for name, value in node.items():
        if isinstance(value, dict) and value:
            yield from describe_keys(value, f"{prefix}{name}.")
        elif prefix + name == "MODEL.DEVICE":
            yield prefix + name, "depends on the machine"
        else:
            yield prefix + name, "section" if isinstance(value, dict) else f"default {value!r}"


class ParserFound(BaseException):
    """Ends a tool when it starts to parse its command line."""


def parser_of(tool):
    def stop(parser, *args, **kwargs):
        raise ParserFound(parser)

    parsing = {"parse_known_args": stop, "parse_known_intermixed_args": stop}
    with (
        mock.patch.multiple(argparse.ArgumentParser, **parsing),
        mock.patch.object(sys, "path", sys.path[:]),
    ):
        try:
            runpy.run_path(str(tool), run_name="__main__")
        except ParserFound as found:
            return found.args[0]
    raise LookupError(f"{tool} parses no command line.")


def describe_flags(parser):
    flags = {"required": " ".join(action.dest for action in parser._actions if action.required)}
    for action in parser._actions:
        values = 1 if action.nargs is None else action.nargs
        for flag in action.option_strings or [action.dest]:
            flags[flag] = f"sets {action.dest}, takes {values}, default {action.default!r}"
            flags |= {f"{flag} {choice}": "choice" for choice in action.choices or ()}
    return flags


def describe_scripts():
    text = (TREE / "pyproject.toml").read_text(encoding="utf-8")
    scripts = re.findall(r'^([\w-]+) = "hookline_tools\.(\w+):(\w+)"$', text, re.MULTILINE)
    return {
        script: f"runs tools/{tool}.py"
        for script, tool, function in scripts
        if callable(runpy.run_path(str(TREE / "tools" / f"{tool}.py")).get(function))
    }


class Source(str):
    __repr__ = str.__str__


def literal(value):
    """Returns `value` as a Python expression that is the same in every process."""
    if isinstance(value, enum.Enum):
        return repr(value.value)
    return "..." if repr(value).startswith("<") else repr(value)


def signature(function):
    """Returns the parameters as they are written in a `def`, without annotations."""
    plain = [
        p.replace(
            annotation=p.empty,
            default=p.empty if p.default is p.empty else Source(literal(p.default)),
        )
        for p in inspect.signature(function).parameters.values()
    ]
    return str(inspect.Signature(plain))


def breaking_changes(released, current):
    """Returns one line for each thing in `released` that `current` no longer offers."""
    changes = []
    for owner, members in released.items():
        for name, was in members.items():
            now = current.get(owner, {}).get(name)
            if now is None or not is_compatible(was, now):
                changes.append(
                    f"{owner}: {name} was `{was}`, and is {f'`{now}`' if now else 'gone'}"
                )
    return changes


def is_compatible(was, now):
    if was == now or (was, now) == ("read-only attribute", "attribute"):
        return True
    if was.endswith("attribute"):
        return now.startswith("class attribute")
    old, new = (
        re.fullmatch(r"(function|class|method|class method)(\(.*\))", t) for t in (was, now)
    )
    return bool(old and new) and old[1] == new[1] and accepts_same_calls(old[2], new[2])


def accepts_same_calls(old_signature, new_signature):
    old, new = (ast.parse(f"def f{s}: pass").body[0].args for s in (old_signature, new_signature))
    old_order, new_order = ([p.arg for p in a.posonlyargs + a.args] for a in (old, new))
    old_defaults, new_defaults = defaults(old), defaults(new)
    return (
        (new_order if old.vararg else new_order[: len(old_order)]) == old_order
        and len(new.posonlyargs) <= len(old.posonlyargs)
        and bool(new.vararg or not old.vararg)
        and bool(new.kwarg or not old.kwarg)
        and old_defaults.keys() <= new_defaults.keys()
        and all(new_defaults[name] == value for name, value in old_defaults.items() if value)
        and all(value for name, value in new_defaults.items() if name not in old_defaults)
    )


def defaults(arguments):
    """Returns each named parameter's default as source code, or None if it is required."""
    positional = arguments.posonlyargs + arguments.args
    values = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(positional + arguments.kwonlyargs, values + arguments.kw_defaults, strict=True)
    return {parameter.arg: value and ast.unparse(value) for parameter, value in pairs}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        text = yaml.safe_dump(describe(Path(scratch)), sort_keys=False, width=1000)
    header = "# Written by `python -m tests.release.record`. Do not edit.\n"
    Path(sys.argv[1]).write_text(header + text, encoding="utf-8")
