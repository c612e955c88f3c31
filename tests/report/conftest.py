"""Run folders to report on, and a headless Chromium to open the pages in."""

import itertools
import json
import os
import shutil
import subprocess

import pytest

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--remote-debugging-pipe",
]
# Chromium speaks its DevTools protocol on descriptors 3 and 4, so no port is opened.
WITH_PIPES = 'exec "$@" 3<&0 4>&1 >&2'


class Browser:
    """One tab, with a record of the requests and errors of the page that it shows."""

    def __init__(self, program, profile):
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        command = [program, *FLAGS, *as_root, f"--user-data-dir={profile}"]
        self._process = subprocess.Popen(
            ["sh", "-c", WITH_PIPES, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._ids, self._unread, self._events, self._tab = itertools.count(1), b"", [], {}
        target = self.call("Target.createTarget", url="about:blank")
        self._tab = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Network", "Runtime", "Log"):
            self.call(f"{domain}.enable")

    def _receive(self):
        while b"\0" not in self._unread:
            chunk = self._process.stdout.read1()
            assert chunk, "Chromium has quit"
            self._unread += chunk
        text, self._unread = self._unread.split(b"\0", 1)
        message = json.loads(text)
        if "method" in message:
            self._events.append(message)
        return message

    def call(self, method, **params):
        request = {"id": next(self._ids), "method": method, "params": params, **self._tab}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (reply := self._receive()).get("id") != request["id"]:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def events(self, method):
        return [event["params"] for event in self._events if event["method"] == method]

    def open(self, path, width=1300, height=900):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self._events.clear()
        self.call("Page.navigate", url=path.as_uri())
        while not self.events("Page.loadEventFired"):
            self._receive()
        self.settle()

    def settle(self):
        """Let the page draw what has come into view."""
        for _ in range(4):
            self.evaluate("new Promise(requestAnimationFrame)")

    def evaluate(self, script):
        reply = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector):
        found = f"document.querySelectorAll({json.dumps(selector)})"
        return self.evaluate(f"[...{found}].map((element) => element.textContent)")

    def requests(self):
        return [event["request"]["url"] for event in self.events("Network.requestWillBeSent")]

    def complaints(self):
        kinds = ("Runtime.exceptionThrown", "Runtime.consoleAPICalled", "Log.entryAdded")
        return [event for kind in kinds for event in self.events(kind)]

    def close(self):
        self._process.communicate(timeout=60)  # it quits when its pipe closes


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("needs chromium on PATH, or its path in CHROMIUM")
    browser = Browser(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture(scope="session")
def make_run():
    """Write a run folder. A file's content is text, bytes, or a list of records for JSON lines."""

    def make(folder, **files):
        folder.mkdir(parents=True)
        for stem, content in files.items():
            if isinstance(content, list):
                content = "".join(json.dumps(record) + "\n" for record in content)
            path = folder / f"{stem}.{'yaml' if stem == 'config' else 'json'}"
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return folder

    return make
