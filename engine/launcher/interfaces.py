"""Chooses the network interface that the collectives use.

Gloo would use the address of the machine's own name, which Debian and Ubuntu map to 127.0.1.1.
"""

import ipaddress
import json
import os
import socket
from contextlib import suppress

import psutil
import torch.distributed as dist

from .rendezvous import StoreAddress

_LOOPBACK = "127.0.0.1"


def choose_interface(master: StoreAddress, store: dist.Store, rank: int, world_size: int) -> None:
    """Make gloo use the interface that reaches `master`, unless the user has chosen one.

    All ranks must call this. If they are all on one machine, they listen on loopback only.
    """
    interfaces = {
        each.address.partition("%")[0]: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family in (socket.AF_INET, socket.AF_INET6)
    }
    if master.is_loopback:
        address, variables = _LOOPBACK, ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"]
    else:
        address = _own_address(master.host, [*interfaces], store, rank, world_size)
        variables = ["GLOO_SOCKET_IFNAME"]  # NCCL avoids loopback by itself
    for variable in variables if address in interfaces else ():
        os.environ.setdefault(variable, interfaces[address])


def _own_address(host: str, own: list[str], store: dist.Store, rank: int, world_size: int) -> str:
    if not host and rank == 0:  # a file names no machine, so rank 0 offers its addresses
        store.set("addresses", json.dumps([*_resolve(socket.gethostname()), *own]))
    candidates = _resolve(host) if host else json.loads(store.get("addresses"))
    for remote in candidates:
        is_own = remote in own or ipaddress.ip_address(remote).is_loopback
        if not is_own and (source := _source_towards(remote)):
            store.set(f"master/{rank}", remote)
            return source
    # This is the master's machine, which learns its address from the ranks on other machines.
    store.set(f"master/{rank}", "")
    seen_as = (store.get(f"master/{other}").decode() for other in range(world_size))
    return next(filter(None, seen_as), _LOOPBACK if candidates else "")


def _resolve(host: str) -> list[str]:
    with suppress(socket.gaierror):
        return [str(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
    return []


def _source_towards(address: str) -> str:
    """Return the own address on the route to `address`. Connecting by UDP sends nothing."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))
        return probe.getsockname()[0]
    return ""
