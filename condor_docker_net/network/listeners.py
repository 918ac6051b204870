"""Who listens on a TCP port. /proc/net/tcp would tell too, but reading it walks the kernel's whole table."""

import socket
import struct
from ipaddress import ip_address

from . import netlink

NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY = 4, 20
TCP_LISTEN = 10
_REQUEST = struct.Struct("=BBxxI2s46x")  # struct inet_diag_req_v2: family, protocol, states, port
_ANSWER = struct.Struct("=4x2s2x16s44xI")  # struct inet_diag_msg: port, address, inode


def inodes(host: str, port: int) -> set[int]:
    """ss --listening --tcp src HOST:PORT"""
    address, number = ip_address(host).packed, port.to_bytes(2)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << TCP_LISTEN, number)
    found = (_ANSWER.unpack_from(body) for _, body in netlink.dump(NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, request))
    return {inode for at_port, at, inode in found if at_port == number and at.startswith(address)}
