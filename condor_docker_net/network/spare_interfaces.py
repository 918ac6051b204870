"""Lends one of the node's spare interfaces to a job, and restores it afterwards."""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Error
from ..values import Usage
from . import namespaces
from .links import JOB_NAME, exists, netlink_to, traffic
from .routing import IFA_F_NODAD, IFF_UP, RT_SCOPE_UNIVERSE


@dataclass(frozen=True)
class Spare:
    """An interface's state before it was lent. Changing its namespace takes it down and removes its addresses."""

    name: str
    was_up: bool
    addresses: tuple[str, ...]
    before: Usage


def describe(name: str) -> Spare:
    if name == JOB_NAME or not (counted := traffic(name)):
        raise Error(f"the interface {name[:50]!r} is not there, or has the name of the job's own")
    with netlink_to(f"look at the interface {name}") as netlink:
        index = socket.if_nametoindex(name)
        (link,) = netlink.link("get", index=index)
        entries = [entry for entry in netlink.addr("dump", index=index) if entry["scope"] == RT_SCOPE_UNIVERSE]
    addresses = tuple(f"{entry.get('address')}/{entry['prefixlen']}" for entry in entries)
    # `traffic` swaps in and out, for the host's end of a veth. Here the job gets this very interface, so swap back.
    before = Usage(counted.network_out, counted.network_in, counted.packets_out, counted.packets_in)
    return Spare(name, bool(link["flags"] & IFF_UP), addresses, before)


def lend(spare: Spare, namespace: Path) -> None:
    """Move the interface into the namespace, unless it is there already, and bring it up with its addresses."""
    if exists(spare.name):
        with namespaces.opened(namespace) as target, netlink_to(f"lend {spare.name} to the job") as netlink:
            netlink.link("set", index=socket.if_nametoindex(spare.name), net_ns_fd=target)
    with namespaces.inside(namespace), netlink_to(f"set up {spare.name} for the job") as netlink:
        _configure(netlink, spare, up=True)


def take_back(spare: Spare, namespace: Path) -> None:
    """Move the interface back if it is still lent, and restore it. A virtual one would die with the namespace."""
    if not exists(spare.name):
        if not namespaces.is_pinned(namespace) or used(spare, namespace) is None:
            return  # the job's owner has deleted it; its plugin will report it missing
        connection = netlink_to(f"take {spare.name} back")
        with namespaces.opened(namespaces.OWN) as node, namespaces.inside(namespace), connection as netlink:
            netlink.link("set", index=socket.if_nametoindex(spare.name), net_ns_fd=node)
    with netlink_to(f"set up {spare.name} again") as netlink:
        _configure(netlink, spare, up=spare.was_up)


def _configure(netlink: Any, spare: Spare, *, up: bool) -> None:
    index = socket.if_nametoindex(spare.name)
    netlink.link("set", index=index, state="up" if up else "down")
    for address, _, length in (text.partition("/") for text in spare.addresses):
        netlink.addr("replace", index=index, address=address, prefixlen=int(length), flags=IFA_F_NODAD)


def used(spare: Spare, namespace: Path) -> Usage | None:
    """Return the interface's traffic since it was lent, or None if it is not in the namespace."""
    with namespaces.inside(namespace):
        rows = Path("/proc/thread-self/net/dev").read_text(errors="replace").splitlines()[2:]
    for name, _, figures in (row.rpartition(":") for row in rows):
        if name.strip() == spare.name:
            now = [int(figures.split()[column]) for column in (0, 8, 1, 9)]
            # Some drivers begin again at 0 when the interface comes up.
            pairs = list(zip(now, (count or 0 for count in vars(spare.before).values()), strict=False))
            return Usage(*(now if any(new < old for new, old in pairs) else (new - old for new, old in pairs)))
    return None
