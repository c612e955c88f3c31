"""Names that a config can use for classes and functions."""

import inspect
from collections.abc import Mapping
from typing import Any

from fvcore.common import registry

from .errors import InputError, did_you_mean


def is_built_in(obj: object) -> bool:
    """Whether `obj` was defined by Hookline rather than by its user."""
    obj = getattr(obj, "func", obj)  # see through functools.partial
    return (getattr(obj, "__module__", None) or "").startswith("engine.")


class Registry(registry.Registry):
    """fvcore's registry, with helpful errors. A user's entry replaces a built-in of its name."""

    def _do_register(self, name: str, obj: Any) -> None:
        taken = self._obj_map.get(name)
        if taken is not None and not is_built_in(taken):
            raise InputError(
                f"The {self._name} {name} is registered twice, by {taken.__module__} and by "
                f"{obj.__module__}. Rename one of them."
            )
        self._obj_map[name] = obj

    def get(self, name: str) -> Any:
        if name not in self._obj_map:
            raise UnknownNameError(
                f"There is no {self._name} named {name!r}.{did_you_mean(name, self._obj_map)} "
                f"Registered: {', '.join(sorted(self._obj_map)) or 'none'}. "
                "If it is your own, name its file in IMPORTS."
            )
        return self._obj_map[name]

    def build(self, entry: Mapping[str, Any], **offered: Any) -> Any:
        """Build `{"NAME": name, **arguments}`, adding those `offered` that it requires."""
        if not isinstance(entry, Mapping) or "NAME" not in entry:
            raise InputError(f"The {self._name} entry {entry!r} must look like {{NAME: ..., ...}}.")
        arguments = dict(entry)
        name = arguments.pop("NAME")
        factory = self.get(name)
        signature = inspect.signature(factory)
        required = [p.name for p in signature.parameters.values() if p.default is p.empty]
        arguments = {key: offered[key] for key in required if key in offered} | arguments
        try:
            signature.bind_partial(**arguments)  # a misspelt argument explains a missing one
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


class UnknownNameError(InputError, KeyError):
    """A look-up failed. It is also the `KeyError` that code written for Detectron2 catches."""

    __str__ = ValueError.__str__
