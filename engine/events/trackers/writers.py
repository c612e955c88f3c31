"""The writers for Weights & Biases and MLflow."""

import importlib.util
import json
import os
import secrets
import sys
from collections.abc import Mapping
from typing import Any

import torch

from engine import comm
from engine.utils import InputError, import_extra
from engine.utils.current_run import announce_write
from engine.utils.file_io import is_remote
from engine.utils.output_file import OutputFile
from engine.utils.signals import Interrupted
from engine.utils.urls import redact_urls

from ..storage import get_event_storage
from ..writers import WRITER_REGISTRY, ScalarWriter
from .client_process import ClientProcess, Message


class _TrackerWriter(ScalarWriter):
    """Mirrors a run in a tracker, from rank 0.

    The tracker run's id is kept in `output_dir`. After a kill or an outage, the values that the
    tracker is missing are sent from `metrics.json`.
    """

    tracker: str  # the name of its module, and of the extra that installs it

    def __init__(
        self,
        output_dir: str,
        cfg: Mapping[str, Any] | None,
        timeout: float,
        window_size: int,
        options: dict[str, Any],
    ) -> None:
        super().__init__(window_size)
        if importlib.util.find_spec(self.tracker) is None:
            import_extra(self.tracker, self.tracker)  # raises with the install command
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise InputError(f"{type(self).__name__}'s timeout is {timeout!r}. Give it in seconds.")
        self._output_dir = os.fspath(output_dir)
        self._timeout = timeout
        # Convert to plain values, because the client cannot unpickle a `CfgNode`.
        self._arguments = json.loads(json.dumps({"config": cfg or {}, **options}, default=str))
        # The other arguments say how to connect, and need their passwords.
        for key in self._arguments.keys() & {"config", "name", "notes", "tags"}:
            self._arguments[key] = redact_urls(self._arguments[key])
        self._ids = OutputFile.at(os.path.join(self._output_dir, "trackers.json"))
        self._run_id = ""
        self._resumed = False
        self._last_image = -1
        self._client: ClientProcess | None = None

    def rewind(self, iteration: int) -> None:
        super().rewind(iteration)
        self._resumed = True

    def write(self) -> None:
        if not comm.is_main_process():
            return
        rows: dict[int, dict[str, Any]] = self.new_scalars()
        # The images stay in the storage, where other writers look for them.
        images = [entry for entry in get_event_storage().images if entry[2] > self._last_image]
        for name, image, iteration in images:
            rows.setdefault(iteration, {})[name] = _as_bytes(image)
            self._last_image = iteration
        self._get_client().send(dict(sorted(rows.items())))

    def close(self) -> None:
        if self._client is not None:
            client, self._client = self._client, None
            client.close(_exit_code(), self._timeout)
            self._ids.close()

    def _get_client(self) -> ClientProcess:
        if self._client is None:
            announce_write(self._ids.path)
            if not self._resumed:
                self._create_run_id()
            history = OutputFile.at(os.path.join(self._output_dir, "metrics.json")).read
            name = type(self).__name__
            self._client = ClientProcess(name, self._first_message, history, self._resumed)
            self._resumed = True  # training that continues after `close` uses the same run
        return self._client

    def _first_message(self) -> Message:
        """The client's thread calls this, and calls it again later if the file cannot be read."""
        self._run_id = self._run_id or _parse_ids(self._ids.read()).get(self.tracker, "")
        if not self._run_id:
            self._create_run_id()
        return self.tracker, {"run_id": str(self._run_id), **self._arguments}

    def _create_run_id(self) -> None:
        self._run_id = run_id = secrets.token_hex(8)
        self._ids.edit(lambda text: json.dumps(_parse_ids(text) | {self.tracker: run_id}) + "\n")


@WRITER_REGISTRY.register()
class WandbWriter(_TrackerWriter):
    """Sends scalars, images and the config to Weights & Biases.

    Args:
        name: the run's name. The default is the name of `output_dir`.
        timeout: the seconds that the end of training waits for the tracker.
        init_arguments: passed to `wandb.init`, such as `entity`, `group`, `tags` or `mode`.
    """

    tracker = "wandb"

    def __init__(
        self,
        output_dir: str,
        cfg: Mapping[str, Any] | None,
        project: str | None = None,
        name: str | None = None,
        timeout: float = 60.0,
        window_size: int = 20,
        **init_arguments: Any,
    ) -> None:
        if taken := sorted(init_arguments.keys() & {"id", "resume", "resume_from", "fork_from"}):
            raise InputError(
                f"WandbWriter sets {taken[0]} itself: a resumed job continues the run whose id is "
                "in trackers.json in its folder. Leave the argument out."
            )
        local = "." if is_remote(output_dir) else output_dir
        options = {
            "project": project or os.environ.get("WANDB_PROJECT", "hookline"),
            "name": name or os.environ.get("WANDB_NAME", _folder_name(output_dir)),
            "dir": os.environ.get("WANDB_DIR", os.path.abspath(local)),
            **init_arguments,
        }
        settings = {"console": "off", "program": sys.argv[0]}
        options["settings"] = settings | init_arguments.get("settings", {})
        super().__init__(output_dir, cfg, timeout, window_size, options)


@WRITER_REGISTRY.register()
class MLflowWriter(_TrackerWriter):
    """Sends scalars, images and the config to MLflow.

    Args:
        tracking_uri: the server or store; by default MLflow's own choice.
        experiment: created if it does not exist.
        name: the run's name. The default is the name of `output_dir`.
        timeout: the seconds that the end of training waits for the tracker.
    """

    tracker = "mlflow"

    def __init__(
        self,
        output_dir: str,
        cfg: Mapping[str, Any] | None,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        timeout: float = 60.0,
        window_size: int = 20,
    ) -> None:
        options = {
            "tracking_uri": tracking_uri,
            "experiment": str(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "hookline")),
            "name": str(name or _folder_name(output_dir)),
            "tags": {key: str(value) for key, value in (tags or {}).items()},
        }
        super().__init__(output_dir, cfg, timeout, window_size, options)


def _parse_ids(text: str) -> dict[str, str]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):  # missing or damaged; a new run gets the whole history
        return {}


def _exit_code() -> int:
    """Return the job's exit code. Writers are closed while its exception is propagating."""
    error = sys.exc_info()[1]
    return 128 + error.signal if isinstance(error, Interrupted) else int(error is not None)


def _folder_name(path: str) -> str:
    return os.path.basename(os.path.abspath(path))


def _as_bytes(image: torch.Tensor) -> Any:
    """Convert a `[channels, height, width]` tensor to a `[height, width, channels]` byte array."""
    if image.is_floating_point():
        image = (image.float().clamp(0, 1) * 255).round()
    return image.to(torch.uint8).movedim(0, -1).numpy() if image.ndim == 3 else image.byte().numpy()
