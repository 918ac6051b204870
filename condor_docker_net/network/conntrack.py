"""The kernel's connection tracking: the only place that knows which job a translated port stands for."""

import socket
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from . import netlink
from .netlink import NETLINK_NETFILTER, attributes

NFNLGRP_CONNTRACK_NEW, NFNLGRP_CONNTRACK_DESTROY = 1, 3
CT_NEW, CT_GET, CT_DELETE = 0x100, 0x101, 0x102  # NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_*
CTA_TUPLE_ORIG, CTA_TUPLE_REPLY = 1, 2
CTA_TUPLE_IP, CTA_TUPLE_PROTO = 1, 2
CTA_IP_V4_SRC, CTA_IP_V4_DST, CTA_IP_V6_SRC, CTA_IP_V6_DST = 1, 2, 3, 4
CTA_PROTO_NUM, CTA_PROTO_SRC_PORT, CTA_PROTO_DST_PORT = 1, 2, 3
SO_RCVBUFFORCE = 33

_NFGENMSG_BYTES = 4
_BUFFER_BYTES = 16 << 20
_EVENTS = Path("/proc/sys/net/netfilter/nf_conntrack_events")


class End(NamedTuple):
    address: bytes
    port: int  # 0 where the protocol has none


class Flow(NamedTuple):
    """Each side as it knows itself, and as the other side sees it."""

    is_over: bool
    protocol: int
    caller: End
    called_as: End
    callee: End
    caller_as: End


def events_are_off() -> bool:
    return _EVENTS.exists() and _EVENTS.read_text().strip() == "0"


def notices() -> socket.socket:
    """Tells of each connection that begins or is forgotten. Reading raises ENOBUFS once some were lost."""
    listener = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, NETLINK_NETFILTER)
    try:
        try:
            listener.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, _BUFFER_BYTES)
        except PermissionError:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _BUFFER_BYTES)
        listener.bind((0, 1 << (NFNLGRP_CONNTRACK_NEW - 1) | 1 << (NFNLGRP_CONNTRACK_DESTROY - 1)))
    except OSError:
        listener.close()
        raise
    return listener


def current() -> Iterator[Flow]:
    """conntrack -L"""
    return _flows(netlink.dump(NETLINK_NETFILTER, CT_GET, bytes(_NFGENMSG_BYTES)))


def parse(data: bytes) -> Iterator[Flow]:
    return _flows(netlink.messages(data))


def _flows(messages: Iterator[tuple[int, bytes]]) -> Iterator[Flow]:
    for kind, body in messages:
        if kind in (CT_NEW, CT_DELETE):
            parts = attributes(body[_NFGENMSG_BYTES:])
            forth, back = _tuple(parts.get(CTA_TUPLE_ORIG, b"")), _tuple(parts.get(CTA_TUPLE_REPLY, b""))
            if forth and back:
                yield Flow(kind == CT_DELETE, *forth, *back[1:])


def _tuple(data: bytes) -> tuple[int, End, End] | None:
    parts = attributes(data)
    ip, proto = attributes(parts.get(CTA_TUPLE_IP, b"")), attributes(parts.get(CTA_TUPLE_PROTO, b""))
    source = ip.get(CTA_IP_V4_SRC) or ip.get(CTA_IP_V6_SRC)
    destination = ip.get(CTA_IP_V4_DST) or ip.get(CTA_IP_V6_DST)
    if not source or not destination:
        return None
    number, first, second = (proto.get(key, b"") for key in (CTA_PROTO_NUM, CTA_PROTO_SRC_PORT, CTA_PROTO_DST_PORT))
    return int.from_bytes(number), End(source, int.from_bytes(first)), End(destination, int.from_bytes(second))
