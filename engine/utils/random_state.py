"""Seeding, saving and restoring the three global generators: torch's, NumPy's and Python's."""

import random
import secrets
from collections.abc import Callable, Iterable, Iterator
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


def _device_generators() -> dict[str, tuple[Any, torch.device]]:
    """The accelerators that this process uses, each with its torch module.

    GPUs are named by their distance from the current one, which a resume may change.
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
    """The state of every generator, as tensors and plain values."""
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
    _set_device_states(_counted_from_current_gpu(state))


def _counted_from_current_gpu(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of a run on `cuda:N` may count its GPUs from `cuda:0`, which was current."""
    if not torch.cuda.is_initialized():
        return state
    name = f"cuda+{torch.cuda.current_device()}"
    is_own = name in state and name not in _device_generators()
    return state | {"cuda+0": state[name]} if is_own else state


def snapshot_generators(
    devices: Iterable[torch.device], others: Iterable[torch.Generator] = ()
) -> Callable[[], None]:
    """A function that gives generators their present states back.

    They are the three of the CPU, those of `devices` and of the current GPU, and `others`.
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


def _snapshot_cpu_generators(others: Iterable[torch.Generator] = ()) -> Callable[[], None]:
    of_torch = [(each, each.get_state()) for each in (torch.default_generator, *others)]
    of_numpy, of_python = np.random.get_state(), random.getstate()

    def restore() -> None:
        for generator, state in of_torch:
            generator.set_state(state)
        np.random.set_state(of_numpy)
        random.setstate(of_python)

    return restore


@contextmanager
def preserved_cpu_generators() -> Iterator[None]:
    """Undo whatever the block does to the three CPU generators."""
    restore = _snapshot_cpu_generators()
    try:
        yield
    finally:
        restore()


@contextmanager
def preserved_random_state(seed: int | None = None) -> Iterator[None]:
    """Undo whatever the block does to any generator. With `seed`, the block starts from it."""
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
