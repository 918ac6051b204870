"""The kernel's connection tracking: the only place that knows which job a translated port stands for.

The messages are taken apart here and not by pyroute2, which needs five times as long for each.
"""

import os
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .firewall import NETLINK_NETFILTER

NFNLGRP_CONNTRACK_NEW, NFNLGRP_CONNTRACK_DESTROY = 1, 3
CT_NEW, CT_GET, CT_DELETE = 0x100, 0x101, 0x102  # NFNL_SUBSYS_CTNETLINK << 8 | IPCTNL_MSG_*
NLMSG_ERROR, NLMSG_DONE = 2, 3
NLM_F_REQUEST, NLM_F_DUMP = 0x1, 0x300
NLA_TYPE_MASK = 0x3FFF
CTA_TUPLE_ORIG, CTA_TUPLE_REPLY = 1, 2
CTA_TUPLE_IP, CTA_TUPLE_PROTO = 1, 2
CTA_IP_V4_SRC, CTA_IP_V4_DST, CTA_IP_V6_SRC, CTA_IP_V6_DST = 1, 2, 3, 4
CTA_PROTO_NUM, CTA_PROTO_SRC_PORT, CTA_PROTO_DST_PORT = 1, 2, 3
SO_RCVBUFFORCE = 33

_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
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
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER) as netlink:
        netlink.settimeout(10)
        header = _HEADER.pack(_HEADER.size + _NFGENMSG_BYTES, CT_GET, NLM_F_REQUEST | NLM_F_DUMP, 1, 0)
        netlink.send(header + bytes(_NFGENMSG_BYTES))
        while True:
            data = netlink.recv(1 << 16)
            yield from parse(data)
            for kind, body in _messages(data):
                if kind == NLMSG_ERROR:
                    number = -struct.unpack_from("=i", body)[0]
                    raise OSError(number, os.strerror(number))
                if kind == NLMSG_DONE:
                    return


def parse(data: bytes) -> Iterator[Flow]:
    for kind, body in _messages(data):
        if kind in (CT_NEW, CT_DELETE):
            parts = _attributes(body[_NFGENMSG_BYTES:])
            forth, back = _tuple(parts.get(CTA_TUPLE_ORIG, b"")), _tuple(parts.get(CTA_TUPLE_REPLY, b""))
            if forth and back:
                yield Flow(kind == CT_DELETE, *forth, *back[1:])


def _messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while offset + _HEADER.size <= len(data):
        length, kind, *_ = _HEADER.unpack_from(data, offset)
        yield kind, data[offset + _HEADER.size : offset + length]
        offset += max(length + 3 & ~3, _HEADER.size)


def _attributes(data: bytes) -> dict[int, bytes]:
    found, offset = {}, 0
    while offset + _ATTRIBUTE.size <= len(data):
        length, kind = _ATTRIBUTE.unpack_from(data, offset)
        found[kind & NLA_TYPE_MASK] = data[offset + _ATTRIBUTE.size : offset + length]
        offset += max(length + 3 & ~3, _ATTRIBUTE.size)
    return found


def _tuple(data: bytes) -> tuple[int, End, End] | None:
    parts = _attributes(data)
    ip, proto = _attributes(parts.get(CTA_TUPLE_IP, b"")), _attributes(parts.get(CTA_TUPLE_PROTO, b""))
    source = ip.get(CTA_IP_V4_SRC) or ip.get(CTA_IP_V6_SRC)
    destination = ip.get(CTA_IP_V4_DST) or ip.get(CTA_IP_V6_DST)
    if not source or not destination:
        return None
    number, first, second = (proto.get(key, b"") for key in (CTA_PROTO_NUM, CTA_PROTO_SRC_PORT, CTA_PROTO_DST_PORT))
    return int.from_bytes(number), End(source, int.from_bytes(first)), End(destination, int.from_bytes(second))
