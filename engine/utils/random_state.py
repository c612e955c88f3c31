"""Seeding, saving and restoring the three global generators: torch's, NumPy's and Python's."""

import ctypes
import random
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def new_seed() -> int:
    """Return a random seed from the operating system."""
    return secrets.randbelow(2**31)


def seed_all_rng(seed: int | None = None) -> None:
    """Seed torch (on every device), NumPy and `random`. The default is a random seed."""
    seed = new_seed() if seed is None else seed
    torch.manual_seed(seed)
    seed_cpu_generators(seed)


def seed_cpu_generators(seed: int) -> None:
    """Seed the three CPU generators, which is much faster than `seed_all_rng`."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def _device_generators() -> dict[str, tuple[Any, torch.device]]:
    """Return the accelerators that this process uses, each with its torch module.

    GPUs are named by their offset from the current one, whose index may change on a resume.
    """
    if torch.cuda.is_initialized():
        current = torch.cuda.current_device()
        return {
            f"cuda{index - current:+d}": (torch.cuda, torch.device("cuda", index))
            for index in range(torch.cuda.device_count())
            if index == current or torch.cuda.memory_reserved(index)
        }
    return {"mps": (torch.mps, torch.device("mps"))} if torch.backends.mps.is_available() else {}


def _get_device_states() -> dict[str, torch.Tensor]:
    return {name: kind.get_rng_state(at) for name, (kind, at) in _device_generators().items()}


def _set_device_states(states: dict[str, Any]) -> None:
    for name, (kind, device) in _device_generators().items():
        if name in states:
            kind.set_rng_state(states[name], device)


def get_random_state() -> dict[str, Any]:
    """Return the state of every generator, as tensors and plain values."""
    version, words, gauss = random.getstate()
    kind, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "numpy": (kind, torch.from_numpy(np.array(keys, dtype=np.int64)), *rest),
        "python": (version, torch.tensor(words), gauss),
        **_get_device_states(),
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Restore what `get_random_state` returned."""
    torch.set_rng_state(state["torch"])
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    if torch.cuda.is_initialized():
        # A checkpoint of a run on `cuda:N` may count its GPUs from `cuda:0`, which was current.
        name = f"cuda+{torch.cuda.current_device()}"
        if name in state and name not in _device_generators():
            state = state | {"cuda+0": state[name]}
    _set_device_states(state)


def snapshot_generators(
    devices: Iterable[torch.device], others: Iterable[torch.Generator] = ()
) -> Callable[[], None]:
    """Return a function that restores generators to their current state.

    It covers the three CPU generators, those of `devices` and of the current GPU, and `others`.
    """
    accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
    if torch.cuda.is_initialized():
        accelerators.add(torch.device("cuda", torch.cuda.current_device()))
    on_devices = {each: torch.get_device_module(each).get_rng_state(each) for each in accelerators}
    restore_cpu = _snapshot_cpu_generators(others)

    def restore() -> None:
        restore_cpu()
        for device, state in on_devices.items():
            torch.get_device_module(device).set_rng_state(state, device)

    return restore


def mt19937_words(bits: np.random.MT19937) -> bytes:
    """Return the key and then the position of `bits`, 100 times faster than its `state` does."""
    return ctypes.string_at(bits.ctypes.state_address, 625 * 4)


class _NumPyStateReader:
    """`np.random.get_state` takes 70 microseconds, so its result is reused while it is valid."""

    def __init__(self) -> None:
        self._words: bytes | None = None
        self._state: Any = None

    def __call__(self) -> Any:
        bits = np.random.mtrand.get_bit_generator()
        if not isinstance(bits, np.random.MT19937):
            return np.random.get_state(legacy=False)
        words = mt19937_words(bits)
        # A draw may take the spare normal number, which changes none of the words.
        if words != self._words or self._state[3]:
            self._words, self._state = words, np.random.get_state()
        return self._state


numpy_state = _NumPyStateReader()


def _snapshot_cpu_generators(others: Iterable[torch.Generator] = ()) -> Callable[[], None]:
    of_torch = [(each, each.get_state()) for each in (torch.default_generator, *others)]
    of_numpy, of_python = numpy_state(), random.getstate()

    def restore() -> None:
        for generator, state in of_torch:
            generator.set_state(state)
        np.random.set_state(of_numpy)
        random.setstate(of_python)

    return restore


@contextmanager
def preserved_cpu_generators() -> Iterator[None]:
    """Restore the three CPU generators after the block."""
    restore = _snapshot_cpu_generators()
    try:
        yield
    finally:
        restore()


@contextmanager
def preserved_random_state(seed: int | None = None) -> Iterator[None]:
    """Restore all global generators after the block. With `seed`, seed them before it."""
    states = _get_device_states()
    with preserved_cpu_generators():
        if seed is not None:
            seed_cpu_generators(seed)
            for kind, device in _device_generators().values():
                kind.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
        try:
            yield
        finally:
            _set_device_states(states)
