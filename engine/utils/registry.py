"""`Registry`, which maps the names used in a config to classes and functions."""

import importlib
import inspect
from collections.abc import Mapping
from typing import Any

from fvcore.common import registry

from .errors import InputError, UnknownNameError, did_you_mean
from .registrations import claim, share_with_ranks


def load_tasks() -> None:
    """Import the built-in tasks, which register their models, data sets and config keys.

    The registries, the catalogs and the config call this on use, so `import engine` does not
    have to. It does nothing if the tasks are already imported, or are being imported.
    """
    importlib.import_module("engine.tasks")


def is_built_in(obj: object) -> bool:
    """Return whether `obj` was defined by Hookline rather than by its user."""
    obj = getattr(obj, "func", obj)  # unwrap functools.partial
    return (getattr(obj, "__module__", None) or "").startswith("engine.")


class Registry(registry.Registry):
    """fvcore's registry, with clearer errors.

    A user's entry replaces a built-in of that name, or one from an earlier execution of the same
    module or notebook.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._entries: dict[str, Any] = {}
        share_with_ranks(name, self, lambda: self._entries)

    @property
    def _obj_map(self) -> dict[str, Any]:
        """The entries, including the tasks'. All of fvcore's methods read this attribute."""
        load_tasks()
        return self._entries

    def _do_register(self, name: str, obj: Any) -> None:
        if not is_built_in(obj):  # built-in hooks and writers register during `import engine`
            load_tasks()
        taken = self._entries.get(name)
        if not claim((id(self), name), is_taken=taken is not None and not is_built_in(taken)):
            raise InputError(
                f"The {self._name} {name} is registered twice, by {taken.__module__} and by "
                f"{obj.__module__}. Rename one of them."
            )
        self._entries[name] = obj

    def get(self, name: str) -> Any:
        """Return the entry called `name`. Raises `UnknownNameError` if there is none."""
        if name not in self:
            raise UnknownNameError(
                f"There is no {self._name} named {name!r}.{did_you_mean(name, self._entries)} "
                f"Registered: {', '.join(sorted(self._entries)) or 'none'}. "
                "If it is your own, name its file in IMPORTS."
            )
        return self._entries[name]

    def build(self, entry: Mapping[str, Any], **offered: Any) -> Any:
        """Call the registered class or function that a config entry names.

        Args:
            entry: `{"NAME": name, **arguments}`.
            offered: values for required parameters that `entry` leaves out.
        """
        if not isinstance(entry, Mapping) or "NAME" not in entry:
            raise InputError(f"The {self._name} entry {entry!r} must look like {{NAME: ..., ...}}.")
        arguments = dict(entry)
        name = arguments.pop("NAME")
        factory = self.get(name)
        signature = inspect.signature(factory)
        required = [p.name for p in signature.parameters.values() if p.default is p.empty]
        arguments = {key: offered[key] for key in required if key in offered} | arguments
        try:
            signature.bind_partial(**arguments)  # report a misspelt argument before a missing one
            signature.bind(**arguments)
        except TypeError as error:
            unknown = [key for key in arguments if key not in signature.parameters]
            hint = did_you_mean(str(unknown[0]), signature.parameters) if unknown else ""
            shown = signature.replace(
                parameters=[p.replace(annotation=p.empty) for p in signature.parameters.values()],
                return_annotation=signature.empty,
            )
            raise InputError(
                f"The {self._name} {name} cannot be built: {error}.{hint} It takes {name}{shown}."
            ) from None
        return factory(**arguments)
