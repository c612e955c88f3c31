"""Seeding, saving and restoring the three global generators: torch's, NumPy's and Python's."""

import random
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def new_seed() -> int:
    """A seed that owes nothing to any generator's state."""
    return secrets.randbelow(2**31)


def seed_all_rng(seed: int | None = None) -> None:
    """Seed torch (on every device), NumPy and `random`; with a fresh seed if none is given."""
    seed = new_seed() if seed is None else seed
    torch.manual_seed(seed)
    seed_cpu_generators(seed)


def seed_cpu_generators(seed: int) -> None:
    """Seed the three CPU generators, which is much quicker than also visiting the devices."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def _devices_in_use() -> dict[str, Any]:
    """The torch modules of the accelerators whose generator this process may have drawn from."""
    if torch.cuda.is_initialized():
        return {"cuda": torch.cuda}
    return {"mps": torch.mps} if torch.backends.mps.is_available() else {}


def get_random_state() -> dict[str, Any]:
    """The state of every generator, as tensors and plain values."""
    version, words, gauss = random.getstate()
    kind, keys, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "numpy": (kind, torch.from_numpy(np.array(keys, dtype=np.int64)), *rest),
        "python": (version, torch.tensor(words), gauss),
        **{name: device.get_rng_state() for name, device in _devices_in_use().items()},
    }


def set_random_state(state: dict[str, Any]) -> None:
    """Restore what `get_random_state` returned."""
    torch.set_rng_state(state["torch"])
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    for name, device in _devices_in_use().items():
        if name in state:
            device.set_rng_state(state[name])


@contextmanager
def preserved_cpu_generators() -> Iterator[None]:
    """Undo whatever the block does to the three CPU generators."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])


@contextmanager
def preserved_random_state(seed: int | None = None) -> Iterator[None]:
    """Undo whatever the block does to any generator. With `seed`, the block starts from it."""
    devices = {device: device.get_rng_state() for device in _devices_in_use().values()}
    with preserved_cpu_generators():
        if seed is not None:
            seed_cpu_generators(seed)
            for device in devices:
                device.manual_seed(seed)
        try:
            yield
        finally:
            for device, state in devices.items():
                device.set_rng_state(state)
