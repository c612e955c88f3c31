"""`DatasetCatalog` and `MetadataCatalog`: data sets and their metadata, by name."""

import inspect
import itertools
import os
from collections import UserDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from engine.protocols import HasSplits, implements
from engine.utils import InputError, did_you_mean
from engine.utils.errors import UnknownNameError
from engine.utils.registrations import claim, may_replace, origin_of, share_with_ranks
from engine.utils.registry import load_tasks

from .summaries import record_summary

_Entry = TypeVar("_Entry")


class _Catalog(UserDict[str, _Entry]):
    """A dict that includes the built-in tasks' entries, which are loaded on first use."""

    @property
    def data(self) -> dict[str, _Entry]:
        load_tasks()
        return vars(self)["data"]

    @data.setter
    def data(self, entries: dict[str, _Entry]) -> None:
        vars(self)["data"] = entries

    def list(self) -> list[str]:
        """Return the registered names."""
        return [*self]

    def remove(self, name: str) -> None:
        """Unregister `name`."""
        del self[name]


class _DatasetCatalog(_Catalog[Callable[[], Any]]):
    """Maps a name to a function that returns a torch data set or a list of samples."""

    def __init__(self) -> None:
        super().__init__()
        self._resolvers: dict[str, Callable[[str], object]] = {}
        self._formats: dict[str, str] = {}

    def register(self, name: str, func: Callable[[], Any]) -> None:
        """Register `func()` as the data set `name`. It must return the same samples every time.

        A module or a cell that runs again replaces its data set, and the metadata set with it.
        """
        if not callable(func):
            raise InputError(f"Register {name!r} with a function that returns the data set.")
        is_taken, earlier = name in self, origin_of(("data set", name))
        if not claim(("data set", name), is_taken):
            raise InputError(f"A data set named {name!r} is already registered. Rename one.")
        if is_taken and earlier and name in MetadataCatalog:
            metadata = vars(MetadataCatalog[name])
            for key in metadata.keys() - {"name"}:
                if origin_of(("metadata", name, key)) in (earlier, None):  # None: from its files
                    del metadata[key]
        self[name] = func

    def add_resolver(self, resolver: Callable[[str], object], formats: str = "") -> None:
        """Add a function that is called with an unknown name, such as a path, to register it.

        Args:
            formats: the paths that it accepts, in words, for the error when none accepts a path.
        """
        load_tasks()  # the built-in resolvers come first
        # A `def` that runs again takes the place of the earlier one. Nothing identifies a lambda.
        name = resolver.__qualname__ if inspect.isfunction(resolver) else "<callable>"
        for key in (f"{name} {index}" for index in itertools.count(1)):
            is_free = key not in self._resolvers
            if is_free or (name.isidentifier() and may_replace(("resolver", key))):
                claim(("resolver", key), is_taken=False)
                self._resolvers[key], self._formats[key] = resolver, formats
                return

    def resolve(self, name: str) -> None:
        """Register `name` through the resolvers if it is unknown. Its data is not loaded."""
        load_tasks()
        for resolver in self._resolvers.values():
            if name not in self:
                resolver(name)
        if name not in self and os.path.exists(os.path.expanduser(name)):
            formats = "; ".join(filter(None, self._formats.values()))
            raise UnknownNameError(
                f"{name} exists, but it is none of these: {formats}. For data of another kind, "
                "register a data set, and name its file in IMPORTS."
            )
        if name not in self:
            raise UnknownNameError(
                f"There is no data set named {name!r}, and no data at that path."
                f"{did_you_mean(name, self)} Registered: {', '.join(sorted(self)) or 'none'}. "
                "If it is your own, name its file in IMPORTS."
            )

    def get(self, name: str, *, training: bool | None = None) -> Any:  # type: ignore[override]
        """Load the data set called `name`. `training` selects the split, if it has several."""
        self.resolve(name)
        load = self[name]
        if training is not None and implements(load, HasSplits):
            load = load.select_split(training)
        dataset = load()
        record_summary(name, dataset, vars(MetadataCatalog.data.get(name, Metadata())))
        return dataset


class Metadata(SimpleNamespace):
    """The metadata of one data set, as attributes.

    Once an attribute is set, only a later execution of that module or notebook can change it.
    """

    def __getattr__(self, key: str) -> Any:
        known = vars(self)
        raise AttributeError(
            f"The metadata of {known.get('name')!r} has no {key}.{did_you_mean(key, known)}"
        )

    def __setattr__(self, key: str, value: Any) -> None:
        is_claimed = claim(("metadata", vars(self).get("name"), key), is_taken=key in vars(self))
        if not is_claimed and vars(self)[key] != value:
            raise InputError(
                f"The metadata of {self.name!r} already has {key} = {vars(self)[key]!r}, "
                f"so it cannot become {value!r}."
            )
        super().__setattr__(key, value)

    def set(self, **kwargs: Any) -> "Metadata":
        for key, value in kwargs.items():
            setattr(self, key, value)
        return self

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(key, default)

    def as_dict(self) -> dict[str, Any]:
        return dict(vars(self))


class _MetadataCatalog(_Catalog[Metadata]):
    """Maps a data set's name to its `Metadata`."""

    def get(self, name: str) -> Metadata:  # type: ignore[override]
        """Return the metadata of `name`, creating it if needed."""
        return self.setdefault(name, Metadata(name=name))


DatasetCatalog = _DatasetCatalog()
MetadataCatalog = _MetadataCatalog()
# `data` would load the tasks.
share_with_ranks("data set", DatasetCatalog, lambda: vars(DatasetCatalog)["data"])
share_with_ranks("data set resolver", DatasetCatalog, lambda: DatasetCatalog._resolvers)
share_with_ranks("metadata", MetadataCatalog, lambda: vars(MetadataCatalog)["data"])
