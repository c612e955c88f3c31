"""Test machines: network namespaces on one bridge, each with its own name, processes and disk.

As on Ubuntu, each maps its own name to 127.0.1.1. Each also has an interface that leads nowhere.
No address outside these namespaces can be reached from them.
"""

import os
import shutil
import subprocess
import uuid

PORT = 29500
_ENTER = """
hostname "$1" && mount --bind "$2/hosts" /etc/hosts && mount --bind "$2/names" /etc/nsswitch.conf &&
mount --bind "$2/disk" "$3" && shift 3 && "$@"
"""


def can_make_hosts():
    tools = shutil.which("ip") and shutil.which("unshare")
    probe = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "true"]
    return tools and os.geteuid() == 0 and subprocess.run(probe).returncode == 0


def ip(*words):
    subprocess.run(["ip", *words], check=True)


class Hosts:
    """`count` machines named `node0` and so on. On each, `mount_point` is a disk of its own."""

    def __init__(self, folder, count):
        self.folder, self.count = folder, count
        self.mount_point = folder / "disk"
        self._prefix = f"hookline-{uuid.uuid4().hex[:8]}"
        self._switch, self._made = f"{self._prefix}-switch", []

    def __enter__(self):
        self.mount_point.mkdir()
        try:
            self._add_namespace(self._switch)
            ip("-n", self._switch, "link", "add", "bridge0", "up", "type", "bridge")
            for index in range(self.count):
                self._add_host(index)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in self._made:
            ip("netns", "delete", name)

    def disk(self, index):
        """The folder that machine `index` sees at `mount_point`."""
        return self.folder / f"node{index}" / "disk"

    def command(self, index):
        """The words that run a command on machine `index`. Killing it kills all its processes."""
        unshare = ["unshare", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        arguments = [f"node{index}", self.disk(index).parent, self.mount_point]
        enter = ["sh", "-c", _ENTER, "sh", *arguments]
        return ["ip", "netns", "exec", f"{self._prefix}-{index}", *unshare, *enter]

    def set_connected(self, index, connected):
        """Without its port on the bridge, a machine's packets are dropped, and no one is told."""
        port = ["master", "bridge0"] if connected else ["nomaster"]
        ip("-n", self._switch, "link", "set", f"port{index}", "up", *port)

    def _add_namespace(self, name):
        ip("netns", "add", name)
        self._made.append(name)
        ip("-n", name, "link", "set", "lo", "up")

    def _add_host(self, index):
        self._add_namespace(name := f"{self._prefix}-{index}")
        ip("-n", name, "link", "add", "docker0", "up", "type", "bridge")
        ip("-n", name, "address", "add", "198.51.100.1/24", "dev", "docker0")
        peer = ["peer", "name", f"port{index}", "netns", self._switch]
        ip("-n", name, "link", "add", f"eth{index}", "up", "type", "veth", *peer)
        ip("-n", name, "address", "add", f"192.0.2.{index + 1}/24", "dev", f"eth{index}")
        self.set_connected(index, True)

        self.disk(index).mkdir(parents=True)
        others = [f"192.0.2.{i + 1} node{i}" for i in range(self.count) if i != index]
        lines = ["127.0.0.1 localhost", f"127.0.1.1 node{index}", *others, ""]
        (self.disk(index).parent / "hosts").write_text("\n".join(lines))
        (self.disk(index).parent / "names").write_text("passwd: files\nhosts: files\n")
