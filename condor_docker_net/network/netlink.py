"""A minimal netlink client for the hot paths. pyroute2 is several times slower, and needs an event loop per socket."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator, Sequence

NETLINK_NETFILTER = 12
NLMSG_ERROR, NLMSG_DONE = 2, 3
NLM_F_REQUEST, NLM_F_ACK, NLM_F_DUMP = 0x1, 0x4, 0x300
NLA_F_NESTED = 0x8000
SO_RCVBUFFORCE = 33
_BUFFER_BYTES = 16 << 20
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
    """Return the attributes by their types. This runs for each tracked connection, so it does without `_records`."""
    found, offset, last, unpack = {}, 0, len(data) - 4, _ATTRIBUTE.unpack_from
    while offset <= last:
        length, kind = unpack(data, offset)
        found[kind & _NLA_TYPE_MASK] = data[offset + 4 : offset + length]
        offset += length + 3 & ~3 or 4
    return found


def items(data: bytes) -> Iterator[bytes]:
    """Yield the attributes of a list, which all have the same type."""
    return (value for _, value in _records(data, _ATTRIBUTE))


def nested(data: bytes, *path: int) -> bytes:
    """Return an attribute within attributes, or nothing if it is missing."""
    for kind in path:
        data = attributes(data).get(kind, b"")
    return data


def text(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="replace")


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Yield the type and payload of each message or attribute. Both begin with their length and type."""
    offset = 0
    while offset + header.size <= len(data):
        length, kind, *_ = header.unpack_from(data, offset)
        yield kind & _NLA_TYPE_MASK, data[offset + header.size : offset + length]
        offset += max(length + 3 & ~3, header.size)


def change(family: int, requests: Sequence[Request], tolerated: int = 0) -> None:
    """Send the requests in one system call and await their answers. Raise the first errno other than `tolerated`."""
    with _opened(family) as netlink:
        change_on(netlink, requests, tolerated)


def change_on(netlink: socket.socket, requests: Sequence[Request], tolerated: int = 0) -> None:
    _send(netlink, [(kind, flags | NLM_F_ACK, body) for kind, flags, body in requests])
    waiting = len(requests)
    while waiting > 0:
        for kind, body in messages(netlink.recv(1 << 16)):
            if kind == NLMSG_ERROR:
                waiting -= 1
                _check(body, tolerated)


def dump(family: int, kind: int, body: bytes) -> Iterator[tuple[int, bytes]]:
    with _opened(family) as netlink:
        _send(netlink, [(kind, NLM_F_DUMP, body)])
        while True:
            for answer, content in messages(netlink.recv(1 << 16)):
                if answer in (NLMSG_DONE, NLMSG_ERROR):
                    _check(content)
                    return
                yield answer, content


def get(family: int, kind: int, body: bytes) -> bytes:
    """Ask for one object, and return the body of the answer."""
    with _opened(family) as netlink:
        _send(netlink, [(kind, 0, body)])
        answer, content = next(messages(netlink.recv(1 << 16)))
    if answer == NLMSG_ERROR:
        _check(content)
    return content


def subscribe(family: int, groups: int) -> socket.socket:
    """Return a socket that receives the notices of the groups in a bit mask. Reading raises ENOBUFS after a loss."""
    notices = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, family)
    notices.bind((0, groups))
    return notices


def enlarge(notices: socket.socket) -> None:
    """Give a socket room for a burst of notices."""
    for option in (socket.SO_RCVBUF, SO_RCVBUFFORCE):  # the second is not allowed in a container
        with contextlib.suppress(PermissionError):
            notices.setsockopt(socket.SOL_SOCKET, option, _BUFFER_BYTES)


def _opened(family: int) -> socket.socket:
    netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, family)
    netlink.settimeout(60)
    return netlink


def _send(netlink: socket.socket, requests: Sequence[Request]) -> None:
    parts = (_HEADER.pack(_HEADER.size + len(b), kind, flags | NLM_F_REQUEST, 0, 0) + b for kind, flags, b in requests)
    netlink.send(b"".join(parts))


def _check(body: bytes, tolerated: int = 0) -> None:
    if (number := -struct.unpack_from("=i", body)[0]) not in (0, tolerated):
        raise OSError(number, os.strerror(number))
