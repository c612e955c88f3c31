"""Data sets by name, and what is known about each."""

from collections import UserDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from engine.utils import InputError, did_you_mean
from engine.utils.registry import UnknownNameError


class _DatasetCatalog(UserDict[str, Callable[[], Any]]):
    """Maps a name to a function that returns a torch data set or a list of samples."""

    def __init__(self) -> None:
        super().__init__()
        self._resolvers: list[Callable[[str], object]] = []

    def register(self, name: str, func: Callable[[], Any]) -> None:
        """Make `func()` the data set called `name`. It must give the same samples every time."""
        if not callable(func):
            raise InputError(f"Register {name!r} with a function that returns the data set.")
        if name in self:
            raise InputError(f"A data set named {name!r} is already registered. Rename one.")
        self[name] = func

    def add_resolver(self, resolver: Callable[[str], object]) -> None:
        """Have `resolver(name)` called for unknown names, such as paths, which it may register."""
        self._resolvers.append(resolver)

    def resolve(self, name: str) -> None:
        """Make sure that `name` is registered, without loading its data."""
        for resolver in self._resolvers:
            if name not in self:
                resolver(name)
        if name not in self:
            raise UnknownNameError(
                f"There is no data set named {name!r}, and no data at that path."
                f"{did_you_mean(name, self)} Registered: {', '.join(sorted(self)) or 'none'}. "
                "If it is your own, name its file in IMPORTS."
            )

    def get(self, name: str) -> Any:  # type: ignore[override]
        """Load the data set called `name`."""
        self.resolve(name)
        return self[name]()

    def list(self) -> list[str]:
        return [*self]

    def remove(self, name: str) -> None:
        del self[name]


class Metadata(SimpleNamespace):
    """Facts about one data set, as attributes. A fact, once set, cannot be given another value."""

    def __getattr__(self, key: str) -> Any:
        known = vars(self)
        raise AttributeError(
            f"The metadata of {known.get('name')!r} has no {key}.{did_you_mean(key, known)}"
        )

    def __setattr__(self, key: str, value: Any) -> None:
        if key in vars(self) and vars(self)[key] != value:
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


class _MetadataCatalog(UserDict[str, Metadata]):
    """Maps a data set's name to its `Metadata`."""

    def get(self, name: str) -> Metadata:  # type: ignore[override]
        """The metadata of `name`, which starts out empty."""
        return self.setdefault(name, Metadata(name=name))

    def list(self) -> list[str]:
        return [*self]

    def remove(self, name: str) -> None:
        del self[name]


DatasetCatalog = _DatasetCatalog()
MetadataCatalog = _MetadataCatalog()
