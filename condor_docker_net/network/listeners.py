"""Finds sockets through netlink's sock_diag. Reading /proc/net instead would walk the kernel's whole tables."""

import socket
import struct
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from . import namespaces, netlink

NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY = 4, 20
TCP_ESTABLISHED, TCP_CLOSE, TCP_LISTEN = 1, 7, 10
INET_DIAG_SKV6ONLY = 11
UNIX_DIAG_NAME, UNIX_DIAG_PEER = 0, 2
UDIAG_SHOW_NAME, UDIAG_SHOW_PEER = 1, 4
_UNIX_REQUEST = struct.Struct("=B3xI4xI8x")  # struct unix_diag_req: family, states, what to show
_UNIX_ANSWER_BYTES = 16
_REQUEST = struct.Struct("=BBxxI2s46x")  # struct inet_diag_req_v2: family, protocol, states, port
_ANSWER = struct.Struct("=4x2s2x16s44xI")  # struct inet_diag_msg: port, address, inode
_OPEN = {socket.IPPROTO_TCP: TCP_LISTEN, socket.IPPROTO_UDP: TCP_CLOSE}  # the state in which anybody may call

Port = tuple[int, int]  # a protocol and a number


class Binding(NamedTuple):
    address: IPv4Address | IPv6Address
    takes_ipv4: bool

    def serves(self, address: IPv4Address | IPv6Address) -> bool:
        if not self.address.is_unspecified:
            return address == self.address
        return self.takes_ipv4 if address.version == 4 else self.address.version == 6


def bound(namespace: Path | None) -> dict[Port, set[Binding]]:
    """Return a namespace's TCP listeners and unconnected UDP sockets, except those on loopback addresses."""
    found: dict[Port, set[Binding]] = {}
    with namespaces.inside(namespace):
        for family, size in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
            for protocol, state in _OPEN.items():
                request = _REQUEST.pack(family, protocol, 1 << state, b"")
                for _, body in netlink.dump(NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, request):
                    port, packed, _ = _ANSWER.unpack_from(body)
                    address = getattr(address := ip_address(packed[:size]), "ipv4_mapped", None) or address
                    only_ipv6 = netlink.nested(body[_ANSWER.size :], INET_DIAG_SKV6ONLY) == b"\1"
                    if not address.is_loopback:
                        found.setdefault((int(protocol), int.from_bytes(port)), set()).add(
                            Binding(address, not only_ipv6)
                        )
    return found


def inodes(host: str, port: int) -> set[int]:
    """Return the inodes of the TCP listeners on an address, as `ss --listening --tcp src HOST:PORT` finds them."""
    address, number = ip_address(host).packed, port.to_bytes(2)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << TCP_LISTEN, number)
    found = (_ANSWER.unpack_from(body) for _, body in netlink.dump(NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, request))
    return {inode for at_port, at, inode in found if at_port == number and at.startswith(address)}


def unix_clients(path_end: bytes) -> set[int]:
    """Return the inodes of this namespace's clients of a Unix socket whose path ends in `path_end`."""
    request = _UNIX_REQUEST.pack(socket.AF_UNIX, 1 << TCP_ESTABLISHED, UDIAG_SHOW_NAME | UDIAG_SHOW_PEER)
    answers = netlink.dump(NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, request)  # includes these clients' server ends
    ends = (netlink.attributes(body[_UNIX_ANSWER_BYTES:]) for _, body in answers)
    served = (end for end in ends if end.get(UNIX_DIAG_NAME, b"").rstrip(b"\0").endswith(path_end))
    return {struct.unpack("=I", end[UNIX_DIAG_PEER])[0] for end in served if UNIX_DIAG_PEER in end}
