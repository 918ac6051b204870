"""Reads the counters of queues over netlink, as `tc -s qdisc` and `tc -s class` do."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from . import netlink

RTM_GETQDISC, RTM_GETTCLASS = 38, 42
TCA_STATS = 3
_TCMSG = struct.Struct("=4xiIII")  # interface, handle, parent, info
_TC_STATS = struct.Struct("=Q4xI16xI")  # bytes, drops, backlog


class Counts(NamedTuple):
    sent: int = 0  # bytes, with the headers that they would have on the wire
    drops: int = 0  # packets
    backlog: int = 0  # bytes that wait now


def of_classes(interface: int) -> dict[int, Counts]:
    """Return the counters of an interface's HTB classes, by handle."""
    return {handle: counts for _, handle, counts in _dump(RTM_GETTCLASS, interface, b"htb\0")}


def of_token_buckets() -> dict[int, Counts]:
    """Return the counters of all TBF queues, by interface."""
    return {interface: counts for interface, _, counts in _dump(RTM_GETQDISC, 0, b"tbf\0")}


def _dump(request: int, interface: int, kind: bytes) -> Iterator[tuple[int, int, Counts]]:
    for _, body in netlink.dump(socket.NETLINK_ROUTE, request, _TCMSG.pack(interface, 0, 0, 0)):
        if body.startswith(kind, _TCMSG.size + 4):  # TCA_KIND comes first
            index, handle, _, _ = _TCMSG.unpack_from(body)
            yield index, handle, Counts(*_TC_STATS.unpack_from(netlink.attributes(body[_TCMSG.size :])[TCA_STATS]))
