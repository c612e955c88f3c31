"""What a trainer saves of its own progress, its hooks and its ranks, and how that comes back."""

import logging
from typing import Any

import torch

from engine import comm
from engine.checkpoint.devices import Devices, record_devices, restore_devices
from engine.checkpoint.plain import from_plain, to_plain
from engine.events import EventStorage
from engine.utils import InputError
from engine.utils.devices import device_of
from engine.utils.random_state import get_random_state, set_random_state

from .hook_base import HookBase
from .hook_runner import HookRunner
from .rank_state import Parts, gather_parts, own_parts, under, without_buffers
from .stopping import Stopping

logger = logging.getLogger(__name__)


class ResumableTrainer:
    """The attributes of a trainer, with `state_dict` and `load_state_dict` over them.

    Attributes:
        iter: the current iteration; after a load, the last finished one.
        finished_iter: the last iteration whose update is complete.
        epoch: the epoch in which the current iteration began, from 0.
        finished_epochs: the epochs that are complete, including this iteration's data.
        ranks_share_epochs: whether each epoch ends at the same step on every rank.
        resumed: whether this launch goes on from a saved state.
        unfinished_hook: the hook in whose `after_step` the state was saved, such as an evaluation.
            A resumed run first finishes that step, from this hook on.
    """

    def __init__(self) -> None:
        self.iter = self.start_iter = self.max_iter = 0
        self.finished_iter = -1
        self.epoch, self.finished_epochs = -1, 0
        self.storage = EventStorage()
        self.ranks_share_epochs = True
        self.resumed = False
        self.unfinished_hook = ""
        self._runner = HookRunner()
        self._stopping = Stopping()
        self._unclaimed: Parts = {}  # loaded, but not yet handed to its owner
        self._saved_devices: Devices = {}

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, as tensors and plain values. It starts no collective."""
        return self._state([self._own_parts()], exact=comm.get_world_size() == 1)

    def gather_state_dict(self) -> dict[str, Any]:
        """The state of all ranks, complete on rank 0. All ranks must call this."""
        self.storage.losses.share()
        return self._state(gather_parts(self._own_parts()), exact=True)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go back to a saved state. Train on with `train(trainer.iter + 1, max_iter)`."""
        if "ranks" not in state_dict:
            raise InputError(
                "This checkpoint's trainer state is not Hookline's, so the run cannot resume from "
                "it. Start a new run from its weights, with MODEL.WEIGHTS."
            )
        state = from_plain(state_dict)
        by_rank = state["ranks"]
        if not state["exact"]:
            logger.warning("One rank saved this checkpoint alone, so the resume is not exact.")
        elif len(by_rank) != comm.get_world_size():
            logger.info("Resuming on %d ranks from %d.", comm.get_world_size(), len(by_rank))
        self.iter = self.finished_iter = state["iteration"]
        self.epoch, self.finished_epochs = state["epoch"], state["finished_epochs"]
        self.unfinished_hook = state["pending"]
        self.resumed = True
        self._stopping.ask(parts.get("stop") for parts in by_rank)
        own = own_parts(by_rank)
        self._saved_devices = own.get("devices", {}) | state.get("devices", {})
        self._load_state(state, own)
        self._unclaimed = own | {f"hooks/{key}": each for key, each in state["hooks"].items()}
        self._restore_hooks()

    # What subclasses extend

    def _shared_state(self) -> dict[str, Any]:
        """What is the same on every rank."""
        return {
            "iteration": self.finished_iter,
            "epoch": self.epoch,
            "finished_epochs": self.finished_epochs,
            "pending": self.unfinished_hook,
            "hooks": self._hook_states(same_on_all_ranks=True),
        }

    def _rank_state(self) -> Parts:
        """What may differ between ranks, in parts that are compared one by one."""
        hooks = self._hook_states(same_on_all_ranks=False)
        histories = self.storage.histories()
        current = {
            "random": get_random_state(),
            **{f"hooks/{key}": state for key, state in hooks.items()},
            **{f"history/{name}": history.state_dict() for name, history in histories.items()},
        }
        waiting = {k: v for k, v in self._unclaimed.items() if k.startswith(("random", "history/"))}
        return current | waiting | {"stop": self._stopping.request}

    def _load_state(self, shared: dict[str, Any], own: Parts) -> None:
        """Take back what a subclass added to the two above."""

    # The rest

    def _state(self, by_rank: list[Parts], exact: bool) -> dict[str, Any]:
        by_rank = [without_buffers(by_rank[0]), *by_rank[1:]]
        shared = self._shared_state()
        devices = record_devices(shared, self._device)
        return to_plain(shared) | {"ranks": by_rank, "exact": exact, "devices": devices}

    def _own_parts(self) -> Parts:
        parts = self._rank_state()
        return to_plain(parts) | {"devices": record_devices(without_buffers(parts), self._device)}

    @property
    def _device(self) -> torch.device:
        return device_of(getattr(self, "model", None))

    def _on_saved_devices(self, name: str, part: Any) -> Any:
        return restore_devices(name, part, self._saved_devices, self._device)

    def _hook_states(self, same_on_all_ranks: bool) -> dict[str, Any]:
        hooks = self._runner.hooks.items()
        states = {k: h.state_dict() for k, h in hooks if h.same_on_all_ranks == same_on_all_ranks}
        return {key: state for key, state in states.items() if state}

    def _restore_hooks(self) -> None:
        """Give the hooks their saved states. One that is registered later gets its own then."""
        for key, hook in self._runner.hooks.items():
            if (name := f"hooks/{key}") in self._unclaimed and _has_state(hook):
                hook.load_state_dict(self._on_saved_devices(name, self._unclaimed.pop(name)))

    def _restore_storage(self) -> None:
        for name, history in under("history/", self._unclaimed).items():
            self.storage.restore_history(name, history, self.start_iter)

    def _restore_random_state(self) -> None:
        """This comes last, since starting the hooks and the loader may draw random numbers."""
        if "random" in self._unclaimed:
            set_random_state(self._unclaimed["random"])
        self._unclaimed = {k: v for k, v in self._unclaimed.items() if k.startswith("hooks/")}


def _has_state(hook: HookBase) -> bool:
    return type(hook).load_state_dict is not HookBase.load_state_dict
