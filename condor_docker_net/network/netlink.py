"""A minimal netlink client for the hot paths. pyroute2 is several times slower, and needs an event loop per socket."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator, Sequence

NETLINK_NETFILTER = 12
NLMSG_ERROR, NLMSG_DONE = 2, 3
NLM_F_REQUEST, NLM_F_ACK, NLM_F_DUMP = 0x1, 0x4, 0x300
_NLA_TYPE_MASK = 0x3FFF
_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")

Request = tuple[int, int, bytes]  # type, flags and body


def attribute(kind: int, value: bytes | str | int) -> bytes:
    if isinstance(value, str):
        value = value.encode() + b"\0"
    elif isinstance(value, int):
        value = struct.pack("=I", value)
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    return _records(data, _HEADER)


def attributes(data: bytes) -> dict[int, bytes]:
    return dict(_records(data, _ATTRIBUTE))


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Yield the type and payload of each message or attribute. Both begin with their length and type."""
    offset = 0
    while offset + header.size <= len(data):
        length, kind, *_ = header.unpack_from(data, offset)
        yield kind & _NLA_TYPE_MASK, data[offset + header.size : offset + length]
        offset += max(length + 3 & ~3, header.size)


def change(family: int, requests: Sequence[Request], tolerated: int = 0) -> None:
    """Send the requests in one system call and await their answers. Raise the first errno other than `tolerated`."""
    with _sent(family, [(kind, flags | NLM_F_ACK, body) for kind, flags, body in requests]) as netlink:
        waiting = len(requests)
        while waiting:
            for _, body in messages(netlink.recv(1 << 16)):
                waiting -= 1
                _check(body, tolerated)


def dump(family: int, kind: int, body: bytes) -> Iterator[tuple[int, bytes]]:
    with _sent(family, [(kind, NLM_F_DUMP, body)]) as netlink:
        while True:
            for answer, content in messages(netlink.recv(1 << 16)):
                if answer in (NLMSG_DONE, NLMSG_ERROR):
                    _check(content)
                    return
                yield answer, content


def subscribe(family: int, groups: int) -> socket.socket:
    """Return a socket that receives the notices of the groups in a bit mask. Reading raises ENOBUFS after a loss."""
    notices = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, family)
    notices.bind((0, groups))
    return notices


@contextlib.contextmanager
def _sent(family: int, requests: Sequence[Request]) -> Iterator[socket.socket]:
    parts = (_HEADER.pack(_HEADER.size + len(b), kind, flags | NLM_F_REQUEST, 0, 0) + b for kind, flags, b in requests)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, family) as netlink:
        netlink.settimeout(60)
        netlink.send(b"".join(parts))
        yield netlink


def _check(body: bytes, tolerated: int = 0) -> None:
    if (number := -struct.unpack_from("=i", body)[0]) not in (0, tolerated):
        raise OSError(number, os.strerror(number))
