"""Reads the kernel's connection tracking, which alone knows which job a port translated by NAT belongs to."""

import errno
import socket
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..kernel.system import read_small, try_write
from ..paths import CONNTRACK_UNCOUNTED
from . import netlink
from .netlink import NETLINK_NETFILTER, NLA_F_NESTED, attribute, attributes

NF_NETLINK_CONNTRACK_NEW, NF_NETLINK_CONNTRACK_DESTROY = 0x1, 0x4
CT_NEW, CT_GET, CT_DELETE = 0x100, 0x101, 0x102  # NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_*
CTA_TUPLE_ORIG, CTA_TUPLE_REPLY, CTA_MARK = 1, 2, 8
CTA_COUNTERS_ORIG, CTA_COUNTERS_REPLY, CTA_COUNTERS_BYTES = 9, 10, 2
CTA_TUPLE_IP, CTA_TUPLE_PROTO = 1, 2
CTA_IP_V4_SRC, CTA_IP_V4_DST, CTA_IP_V6_SRC, CTA_IP_V6_DST = 1, 2, 3, 4
CTA_PROTO_NUM, CTA_PROTO_SRC_PORT, CTA_PROTO_DST_PORT = 1, 2, 3

_ACCOUNTING = "/proc/sys/net/netfilter/nf_conntrack_acct"
_NFGENMSG_BYTES = 4
_SOURCE_OFFSET = 8  # the kernel begins a tuple with CTA_TUPLE_IP, and that with the source address

Filter = Callable[[bytes, bytes, bytes], object]  # takes a flow's caller's address, its callee's, and its mark


class End(NamedTuple):
    address: bytes
    port: int  # 0 where the protocol has none


class Flow(NamedTuple):
    """A tracked connection, with each end's own address and the address that the other end sees (`_as`)."""

    is_over: bool
    protocol: int
    caller: End
    called_as: End
    callee: End
    caller_as: End
    sent: tuple[int | None, int | None] = None, None  # bytes from the caller and from the callee, with IP headers
    mark: bytes = b""


def events_are_off() -> bool:
    return read_small("/proc/sys/net/netfilter/nf_conntrack_events") == "0\n"


def count_bytes() -> None:
    """Have the kernel count the bytes of each new connection, and note that it did not before."""
    if read_small(_ACCOUNTING) == "0\n" and try_write(_ACCOUNTING, "1"):
        CONNTRACK_UNCOUNTED.touch()


def restore() -> None:
    if CONNTRACK_UNCOUNTED.exists():
        try_write(_ACCOUNTING, "0")


def notices() -> socket.socket:
    """Return a socket that reports each new and each forgotten connection."""
    listener = netlink.subscribe(NETLINK_NETFILTER, NF_NETLINK_CONNTRACK_NEW | NF_NETLINK_CONNTRACK_DESTROY)
    netlink.enlarge(listener)
    return listener


def current(matters: Filter) -> Iterator[Flow]:
    """List the tracked connections, as `conntrack -L` does."""
    return flows(netlink.dump(NETLINK_NETFILTER, CT_GET, bytes(_NFGENMSG_BYTES)), matters)


def forget(protocol: int, caller: End, called: End) -> None:
    """Delete a TCP or UDP connection from the kernel's table, if it is there."""
    family, first = (socket.AF_INET, CTA_IP_V4_SRC) if len(caller.address) == 4 else (socket.AF_INET6, CTA_IP_V6_SRC)
    ip = attribute(first, caller.address) + attribute(first + 1, called.address)
    ports = attribute(CTA_PROTO_NUM, bytes([protocol])) + attribute(CTA_PROTO_SRC_PORT, caller.port.to_bytes(2))
    ports += attribute(CTA_PROTO_DST_PORT, called.port.to_bytes(2))
    ends = attribute(CTA_TUPLE_IP | NLA_F_NESTED, ip) + attribute(CTA_TUPLE_PROTO | NLA_F_NESTED, ports)
    body = bytes([family, 0, 0, 0]) + attribute(CTA_TUPLE_ORIG | NLA_F_NESTED, ends)
    netlink.change(NETLINK_NETFILTER, [(CT_DELETE, 0, body)], tolerated=errno.ENOENT)


def flows(messages: Iterator[tuple[int, bytes]], matters: Filter) -> Iterator[Flow]:
    """Parse the flows that matter. Most are the scheduler's own, and parsing takes far longer than asking."""
    for kind, body in messages:
        if kind in (CT_NEW, CT_DELETE):
            parts = attributes(body[_NFGENMSG_BYTES:])
            there, back, mark = (
                parts.get(CTA_TUPLE_ORIG, b""),
                parts.get(CTA_TUPLE_REPLY, b""),
                parts.get(CTA_MARK, b""),
            )
            end = _SOURCE_OFFSET + (4 if body[0] == socket.AF_INET else 16)
            is_wanted = matters(there[_SOURCE_OFFSET:end], back[_SOURCE_OFFSET:end], mark)
            if is_wanted and (call := _tuple(there)) and (answer := _tuple(back)):
                sent = _bytes(parts.get(CTA_COUNTERS_ORIG)), _bytes(parts.get(CTA_COUNTERS_REPLY))
                yield Flow(kind == CT_DELETE, *call, *answer[1:], sent, mark)


def _bytes(counters: bytes | None) -> int | None:
    return int.from_bytes(attributes(counters).get(CTA_COUNTERS_BYTES, b"")) if counters else None


def _tuple(data: bytes) -> tuple[int, End, End] | None:
    parts = attributes(data)
    ip, proto = attributes(parts.get(CTA_TUPLE_IP, b"")), attributes(parts.get(CTA_TUPLE_PROTO, b""))
    source = ip.get(CTA_IP_V4_SRC) or ip.get(CTA_IP_V6_SRC)
    destination = ip.get(CTA_IP_V4_DST) or ip.get(CTA_IP_V6_DST)
    if not source or not destination:
        return None
    number, first, second = (proto.get(key, b"") for key in (CTA_PROTO_NUM, CTA_PROTO_SRC_PORT, CTA_PROTO_DST_PORT))
    return int.from_bytes(number), End(source, int.from_bytes(first)), End(destination, int.from_bytes(second))
