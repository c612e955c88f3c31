"""The key-value store through which launchers and ranks find each other."""

import functools
import ipaddress
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

import torch.distributed as dist

from engine.utils import InputError

RENDEZVOUS_TIMEOUT = timedelta(minutes=30)
_SILENT_SECONDS = 10


@dataclass(frozen=True)
class StoreAddress:
    """A host and a port, or a file that all machines can see."""

    host: str = "127.0.0.1"
    port: int = 0
    file: str = ""

    @classmethod
    def parse(cls, url: str) -> "StoreAddress":
        """Parse `--dist-url`. An empty URL means any free port on loopback."""
        if not url:
            return cls()
        if url.startswith("file://"):
            return cls(host="", file=url.removeprefix("file://"))
        given = url
        if url == "env://":
            url = f"tcp://{os.environ.get('MASTER_ADDR', '')}:{os.environ.get('MASTER_PORT', '')}"
        try:
            parts = urlparse(url if "://" in url else f"tcp://{url}")
            if parts.scheme == "tcp" and parts.hostname and parts.port:
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise InputError(
            f"--dist-url is {given}. Use tcp://HOST:PORT, file:///shared/path, or env:// with "
            "MASTER_ADDR and MASTER_PORT set."
        )

    @property
    def is_loopback(self) -> bool:
        # A machine's own name may resolve to loopback there and to a real address elsewhere.
        try:
            return self.host == "localhost" or ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def serve(self) -> tuple[dist.Store, "StoreAddress"]:
        """Host the store. Returns it, and its address with the port filled in."""
        if self.file:
            return self.connect(), self
        # TCPStore would listen on every interface, so it gets a socket that is already bound.
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server(
                (self.host if self.is_loopback else "", self.port), family=family
            )
        except OSError as error:
            raise InputError(
                f"Cannot listen on port {self.port} ({os.strerror(error.errno or 0)}). Choose "
                "another in --dist-url or, under SLURM, in MASTER_PORT."
            ) from None
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            self.host,
            port,
            is_master=True,
            timeout=RENDEZVOUS_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        return store, replace(self, port=port)

    def connect(self, seconds_refused: float = math.inf) -> dist.Store:
        """Connect to the store, waiting until machine 0 has started it.

        Args:
            seconds_refused: how long to wait while machine 0 answers that its port is closed.
        """
        if self.file:
            return dist.FileStore(self.file)
        name, since = f"machine 0 at {self.host}:{self.port}", time.monotonic()

        def is_listening() -> bool:
            nonlocal since
            if not isinstance(error := self._connection_error(), ConnectionRefusedError):
                since = time.monotonic()
            elif time.monotonic() - since > seconds_refused:
                raise InputError(
                    f"No job has run on {name} for {seconds_refused} s. Unless the job has ended, "
                    "start it there, and run this command again."
                )
            return error is None

        wait_until(is_listening, lambda: name)
        return dist.TCPStore(self.host, self.port, timeout=RENDEZVOUS_TIMEOUT)

    def _connection_error(self) -> OSError | None:
        try:
            socket.create_connection((self.host, self.port), timeout=5).close()
        except socket.gaierror as error:
            if error.errno != socket.EAI_AGAIN:
                raise InputError(f"The host {self.host} in --dist-url does not resolve.") from None
            return error
        except OSError as error:
            return error
        return None


class TimedStore:
    """Wraps a store whose calls would block for as long as its machine is out of reach.

    A call raises `DistNetworkError` after `seconds`, as do all later ones. 0 is no limit.
    """

    def __init__(self, store: dist.Store, seconds: float) -> None:
        self._store, self._seconds = store, seconds
        self._is_lost = False

    def __getattr__(self, name: str) -> Any:
        return functools.partial(self._call, getattr(self._store, name))

    def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        result: futures.Future[Any] = futures.Future()

        def call() -> None:
            try:
                result.set_result(method(*args))
            except Exception as error:
                result.set_exception(error)

        if not self._is_lost:
            threading.Thread(target=call, name="store", daemon=True).start()
        waited = 0  # summed rather than read from a clock, so that a suspension does not count
        while not self._is_lost:
            if futures.wait([result], timeout=1).done:
                return result.result()
            waited += 1
            self._is_lost = 0 < self._seconds <= waited
        raise dist.DistNetworkError(f"No answer for {self._seconds:g} s.")


def wait_until(ready: Callable[[], bool], awaited: Callable[[], str]) -> None:
    """Poll `ready`. Unlike torch's own waits, this can be interrupted by Ctrl-C."""
    if poll(ready, _SILENT_SECONDS):
        return
    message = f"Waiting up to {RENDEZVOUS_TIMEOUT} for {awaited()}."
    print(message, "If a machine was lost, run its command again.", file=sys.stderr, flush=True)
    if not poll(ready, RENDEZVOUS_TIMEOUT.total_seconds() - _SILENT_SECONDS):
        raise InputError(
            f"Waited {RENDEZVOUS_TIMEOUT} for {awaited()}. Check that every machine was started "
            "with the same --num-machines and --dist-url."
        )


def poll(ready: Callable[[], bool], seconds: float) -> bool:
    """Return whether `ready()` becomes true within `seconds`."""
    deadline = time.monotonic() + seconds
    while not ready():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True
