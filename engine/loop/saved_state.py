"""A trainer's state dict: building it, gathering it from all ranks, and loading it.

::

    iteration, epoch, finished_epochs, pending    the TrainState
    optimizers, precision, loss_names, modes      what is the same on all ranks
    requires_grad                                 the flags that training has changed
    recovery                                      the incidents, and the state of their policies
    hooks                                         the hooks whose state is the same on all ranks
    ranks                                         rank 0's parts, then each other rank's that differ
    exact                                         whether a resume gives the unbroken run's bits
    inexact_data                                  the reasons why the ranks' data cannot, if any
    model_size                                    how many ranks had the same samples, if several
    devices                                       where the tensors were

A part is a value that may differ between ranks: `random`, `data`, `stop`, `non_persistent`,
`hooks/<key>`, `history/<metric>`, `buffers/<name>`, or `subclass/<key>` for an entry that a
subclass added.
"""

import logging
from collections.abc import Mapping
from typing import Any

from torch import nn

from engine import comm
from engine.checkpoint.serialization import (
    Devices,
    from_plain,
    record_devices,
    restore_devices,
    to_plain,
)
from engine.events import EventStorage
from engine.parallel import strategy_of, unwrap_model
from engine.parallel.buffers import buffers_of, non_persistent_names, set_buffer
from engine.parallel.shards import contains_shards
from engine.protocols import Stateful
from engine.utils import InputError, map_tensors
from engine.utils.devices import device_of
from engine.utils.random_state import get_random_state, set_random_state
from engine.utils.tensors import digest

from .detectron2_state import is_from_detectron2, load_detectron2_state
from .dispatcher import HookDispatcher
from .hook_base import overrides
from .non_persistent import merged
from .state import TrainState
from .stop import StopController

logger = logging.getLogger(__name__)

Parts = dict[str, Any]
_RANK_COMPONENTS = ("data", "non_persistent")
_BASE_KEYS = {
    *TrainState().state_dict(),
    *("optimizers", "precision", "loss_names", "modes", "hooks", "ranks", "exact", "devices"),
    "inexact_data",
    "requires_grad",
    "recovery",
    "model_size",
}


class SavedState:
    """Builds and loads the state dict, and keeps loaded parts until their owners exist."""

    def __init__(self, state: TrainState, hooks: HookDispatcher, stopping: StopController) -> None:
        self._state, self._dispatcher, self._stopping = state, hooks, stopping
        self._waiting: Parts = {}
        self._devices: Devices = {}
        self._from_rank_0: Parts = {}

    def build(
        self, components: Mapping[str, Stateful], storage: EventStorage, model: object
    ) -> dict[str, Any]:
        """Return this rank's state dict. It starts no collective."""
        shared: dict[str, Any] = self._state.state_dict() | {"hooks": {}}
        if (model_size := strategy_of(model).mesh.model_size) > 1:
            shared["model_size"] = model_size
        own = {"random": get_random_state(), "stop": self._stopping.pending}
        for name, component in components.items():
            (own if name in _RANK_COMPONENTS else shared)[name] = component.state_dict()
        for key, hook in self._dispatcher.hooks.items():
            if not (state := hook.state_dict()):
                continue
            # Only rank 0's `hooks` entry is saved, so it serves only hooks with the same key there.
            if hook.same_on_all_ranks and self._dispatcher.keys_on_rank_0.get(key, key) == key:
                shared["hooks"][key] = state
            else:
                own[f"hooks/{key}"] = state
        own |= {f"history/{name}": each.state_dict() for name, each in storage.histories().items()}
        own |= {k: v for k, v in self._waiting.items() if k.startswith(("random", "history/"))}
        device = device_of(model)
        reasons = _inexact_data([own])
        return to_plain(shared) | {
            "ranks": [to_plain(own) | {"devices": record_devices(own, device)}],
            "exact": comm.get_world_size() == 1 and not reasons,
            "inexact_data": reasons,
            "devices": record_devices(shared, device),
        }

    def load(
        self,
        state_dict: dict[str, Any],
        components: Mapping[str, Stateful],
        model: object,
        accumulate_steps: int,
    ) -> None:
        """Load a state dict. The metrics and the random state wait for training to start."""
        if is_from_detectron2(state_dict):
            hooks = load_detectron2_state(state_dict, self._state, components, accumulate_steps)
            self._waiting = {f"hooks/{key}": state for key, state in hooks.items()}
            return
        if "ranks" not in state_dict:
            raise InputError(
                "This checkpoint's trainer state is neither Hookline's nor Detectron2's, so the "
                "run cannot resume from it. Start a new run from its weights, with MODEL.WEIGHTS."
            )
        saved = from_plain({key: state_dict[key] for key in _BASE_KEYS & state_dict.keys()})
        by_rank = saved["ranks"]
        if reasons := saved.get("inexact_data"):
            logger.warning("This checkpoint is marked as not exact. %s", " ".join(reasons))
        elif not saved["exact"]:
            logger.warning("One rank saved this checkpoint alone, so the resume is not exact.")
        elif len(by_rank) != comm.get_world_size():
            logger.info("Resuming on %d ranks from %d.", comm.get_world_size(), len(by_rank))
        self._state.load_state_dict(saved)
        self._stopping.add_requests(parts.get("stop") for parts in by_rank)
        own = _own_parts(saved, model)
        own["non_persistent"] = merged([each.get("non_persistent", {}) for each in (own, *by_rank)])
        self._devices = saved.get("devices", {}) | own.get("devices", {})
        for name, component in components.items():
            # Version 0.1 saved fewer components.
            state = (own if name in _RANK_COMPONENTS else saved).get(name, {})
            component.load_state_dict(restore_devices(name, state, self._devices, device_of(model)))
        if isinstance(model, nn.Module):
            buffers = _under("buffers/", own)
            for name in buffers_of(unwrap_model(model)).keys() & buffers.keys():
                set_buffer(unwrap_model(model), name, buffers[name])
        self._waiting = {f"hooks/{key}": state for key, state in saved["hooks"].items()} | own
        self._from_rank_0 = {} if _saved_rank(saved, model) else dict(self._waiting)

    def restore_hooks(self, model: object) -> None:
        """Give each registered hook its loaded state, once."""
        for key, hook in self._dispatcher.hooks.items():
            if (name := f"hooks/{key}") in self._waiting and overrides(hook, "load_state_dict"):
                state = self._waiting.pop(name)
                hook.load_state_dict(restore_devices(name, state, self._devices, device_of(model)))

    def correct_shared_hooks(self, model: object) -> None:
        """On a rank that has got rank 0's parts, load rank 0's hook states under rank 0's keys.

        The keys differ if rank 0 has an additional hook of the same class. That is known only once
        the hooks have been matched.
        """
        states, self._from_rank_0 = self._from_rank_0, {}
        for key, key_on_rank_0 in self._dispatcher.keys_on_rank_0.items():
            if key != key_on_rank_0 and (name := f"hooks/{key_on_rank_0}") in states:
                state = restore_devices(name, states[name], self._devices, device_of(model))
                self._dispatcher.hooks[key].load_state_dict(state)

    def restore_metrics(self, storage: EventStorage) -> None:
        for name, history in _under("history/", self._waiting).items():
            storage.restore_history(name, history, storage.iter)

    def rewind(self, storage: EventStorage) -> None:
        """After a load during training, restore the metrics, and let the random numbers go on."""
        for history in storage.histories().values():
            history.forget_from(storage.iter)
        self.restore_metrics(storage)
        self._waiting.pop("random", None)
        self.restore_random_state()

    def restore_random_state(self) -> None:
        """Call this last, because starting the hooks and the loader may draw random numbers."""
        if "random" in self._waiting:
            set_random_state(self._waiting["random"])
        self._waiting = {k: v for k, v in self._waiting.items() if k.startswith("hooks/")}


def gather_ranks(state_dict: Any, model: object) -> Any:
    """On rank 0, add to `state_dict` the parts that differ on other ranks. All must call this."""
    base = find_base(state_dict)
    if base is None or comm.get_world_size() == 1:
        return state_dict
    added = {
        f"subclass/{key}": value
        for key, value in state_dict.items()
        if value is not base and key not in _BASE_KEYS and not contains_shards(value)
    }
    (own,) = base["ranks"]
    own["devices"] |= record_devices(added, device_of(model))
    # Rank 0's buffers are saved with the weights, and its added entries in place.
    parts = own | to_plain(added) | _buffer_parts(model)
    digests = {name: digest(part) for name, part in parts.items()}
    on_rank_0 = comm.broadcast(digests)
    differing = {name: part for name, part in parts.items() if digests[name] != on_rank_0.get(name)}
    gathered = comm.gather(map_tensors(lambda tensor: tensor.detach().cpu().clone(), differing))
    by_rank = [own, *gathered[1:]]
    reasons = _inexact_data(by_rank)
    base.update(ranks=by_rank, exact=not reasons, inexact_data=reasons)
    return state_dict


def scatter_ranks(state_dict: Any, model: object) -> Any:
    """Put this rank's values into the entries of `state_dict` that a subclass added."""
    if (base := find_base(state_dict)) is None:
        return state_dict
    own = _own_parts(base, model)
    return state_dict | {
        key: restore_devices(f"subclass/{key}", value, own["devices"], device_of(model))
        for key, value in _under("subclass/", own).items()
    }


def saved_hook_state(state_dict: Any, key: str, trusted: bool, model: object) -> Any:
    """Return rank 0's state of one hook from a stored state dict, or None if it has none."""
    if (base := find_base(state_dict)) is None:
        return None
    name, on_rank_0 = f"hooks/{key}", base["ranks"][0]
    state = from_plain(base["hooks"].get(key) or on_rank_0.get(name), trusted)
    devices = on_rank_0.get("devices", {}) | base.get("devices", {})
    return restore_devices(name, state, devices, device_of(model))


def find_base(state_dict: Any) -> dict[str, Any] | None:
    """Find the result of `SavedState.build`, which a subclass may have put under a key."""
    candidates = (state_dict, *state_dict.values()) if isinstance(state_dict, dict) else ()
    return next((c for c in candidates if isinstance(c, dict) and {"ranks", "exact"} <= {*c}), None)


def _inexact_data(by_rank: list[Parts]) -> list[str]:
    reasons = (parts.get("data", {}).get("inexact") for parts in by_rank)
    return list(dict.fromkeys(filter(None, reasons)))


def _saved_rank(base: dict[str, Any], model: object) -> int | None:
    """Return the rank that had this one's place in the mesh when `base` was saved, if any did."""
    mesh, size = strategy_of(model).mesh, base.get("model_size", 1)
    rank = mesh.data_rank * size + mesh.model_rank % size
    return rank if rank < len(base["ranks"]) else None


def _own_parts(base: dict[str, Any], model: object) -> Parts:
    """A rank that did not exist when the state was saved gets rank 0's parts, except `random`."""
    by_rank = base["ranks"]
    if (rank := _saved_rank(base, model)) is not None:
        return by_rank[0] | by_rank[rank]
    return {name: part for name, part in by_rank[0].items() if name != "random"}


def _under(prefix: str, parts: Parts) -> Parts:
    return {name.removeprefix(prefix): p for name, p in parts.items() if name.startswith(prefix)}


def _buffer_parts(model: object) -> Parts:
    """Each rank updates its own buffers, such as BatchNorm's statistics."""
    if not isinstance(model, nn.Module) or comm.get_world_size() == 1:
        return {}
    bare = unwrap_model(model)
    unsaved = non_persistent_names(bare)
    return {f"buffers/{k}": v for k, v in buffers_of(bare).items() if k not in unsaved}
