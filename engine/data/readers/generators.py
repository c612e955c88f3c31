"""The random generators that a loader draws from, and ways to repeat its draws."""

import json
import random
import zlib
from array import array
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.random import mtrand

from engine.utils.random_state import mt19937_words, numpy_state, seed_cpu_generators

T = TypeVar("T")
State = tuple[Any, ...]  # the name of the kind of generator, and plain values

KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_NUMPY: Any = np.random.rand
_PYTHON: Any = random.random
GLOBALS = {"torch": torch.default_generator, "numpy": _NUMPY.__self__, "python": _PYTHON.__self__}

_LONGEST_LOG = 1000  # each entry takes about 5 kB in a checkpoint


def state_of(generator: Any) -> State:
    """Return the state of a generator of any of the `KINDS`."""
    if isinstance(generator, torch.Generator):
        return _packed("torch", generator.get_state().numpy().tobytes())
    if isinstance(generator, random.Random):
        return _packed("python", generator.getstate())
    if isinstance(generator, np.random.Generator):
        return "bits", _to_json(generator.bit_generator.state)
    is_global = generator is GLOBALS["numpy"]
    return _packed("numpy", numpy_state() if is_global else generator.get_state())


def _packed(kind: str, state: Any) -> State:
    if kind == "python":
        return kind, state[0], array("I", state[1]).tobytes(), state[2]
    if kind == "numpy" and isinstance(state, tuple):
        return kind, state[0], state[1].tobytes(), *state[2:]
    return kind, _to_json(state) if kind == "numpy" else state


def _to_json(state: Any) -> str:
    return json.dumps(state, default=np.ndarray.tolist)


def with_state(generator: Any, state: State) -> Any:
    """Give `state` to `generator`, or to a new one if that is None, and return it."""
    kind, first, *rest = state
    if kind == "torch":
        generator = generator or torch.Generator()
        generator.set_state(torch.frombuffer(bytearray(first), dtype=torch.uint8))
    elif kind == "python":
        generator = generator or random.Random()
        generator.setstate((first, tuple(array("I", rest[0])), rest[1]))
    elif kind == "bits":
        bits = json.loads(first)
        generator = generator or np.random.Generator(getattr(np.random, bits["bit_generator"])())
        generator.bit_generator.state = bits
    else:
        generator = generator or np.random.RandomState()
        keys = rest and np.frombuffer(rest[0], np.uint32)
        generator.set_state((first, keys, *rest[1:]) if rest else json.loads(first))
    return generator


def seed_generator(generator: Any, seed: int) -> None:
    """Seed a generator of any of the `KINDS`."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


def global_states() -> dict[str, State]:
    """Return the states of the three global CPU generators."""
    return {name: state_of(generator) for name, generator in GLOBALS.items()}


def set_global_states(states: dict[str, State]) -> None:
    """Restore all or some of what `global_states` returned."""
    for name, state in states.items():
        with_state(GLOBALS[name], state)


class PrivateGenerators:
    """Stands in for the global CPU generators during a call, which leaves those as they were."""

    def __init__(self, states: dict[str, State]) -> None:
        self._bits = np.random.MT19937(0)
        self._torch, self._python = torch.get_rng_state(), random.getstate()
        self.load(states)

    def call(self, function: Callable[..., T], *arguments: Any, keep: bool = True) -> T:
        """Return `function(*arguments)`. With `keep`, the next call continues after its draws."""
        generator = torch.default_generator
        of_torch, of_python = generator.get_state(), random.getstate()
        bits = mtrand.get_bit_generator()  # an exchange is much faster than NumPy's `set_state`
        mtrand.set_bit_generator(self._bits)
        if keep:
            generator.set_state(self._torch)
            random.setstate(self._python)
        try:
            return function(*arguments)
        finally:
            if keep:
                self._torch, self._python = generator.get_state(), random.getstate()
            generator.set_state(of_torch)
            random.setstate(of_python)
            mtrand.set_bit_generator(bits)

    def states(self) -> dict[str, State]:
        words = np.frombuffer(mt19937_words(self._bits), np.uint32)
        return {
            "torch": _packed("torch", self._torch.numpy().tobytes()),
            "numpy": _packed("numpy", ("MT19937", words[:-1], int(words[-1]), 0, 0.0)),
            "python": _packed("python", self._python),
        }

    def load(self, states: dict[str, State]) -> None:
        self.call(set_global_states, states)


class DrawLog:
    """Records where a series of calls found the global generators, so that it can be repeated.

    The model draws from the same generators between the calls. An entry is needed only where a
    call draws from one that has moved since the previous call did. If that happens too often, the
    log stops growing, and the generators are seeded before each later call.

    Attributes:
        entries: by the number of the call, the states that it started from.
        script: the entries of an earlier series, which this one is repeating.
    """

    def __init__(self) -> None:
        self.entries: dict[int, dict[str, State]] = {}
        self.script: dict[int, dict[str, State]] = {}
        self._left: dict[str, Any] = {}
        self._seed: int | None = None

    def call(self, number: int, function: Callable[[], T]) -> T:
        """Return `function()`, which is call `number` of the series."""
        if self._seed is not None:
            seed_cpu_generators(self._seed + number)
            return function()
        set_global_states(self.script.get(number, {}))
        before = _read_globals()
        try:
            return function()
        finally:
            for name, (after, _) in _read_globals().items():
                found, state = before[name]
                if found != after:
                    if found != self._left.get(name):
                        self.entries.setdefault(number, {})[name] = _packed(name, state)
                    self._left[name] = after
            if len(self.entries) == _LONGEST_LOG:
                self._seed = zlib.crc32(repr(self.entries[number]).encode())


def _read_globals() -> dict[str, tuple[Any, Any]]:
    """Return for each generator a value that changes with every draw, and its state."""
    of_torch = torch.default_generator.get_state().numpy().tobytes()
    of_numpy, of_python = numpy_state(), random.getstate()
    return {
        "torch": (of_torch, of_torch),
        "numpy": (_packed("numpy", of_numpy), of_numpy),
        "python": ((of_python[1][:2], of_python[1][-1], of_python[2]), of_python),
    }
