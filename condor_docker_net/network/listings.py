"""Lists the kernel's addresses and routes, as `ip address` and `ip route show table all` do."""

import socket
import struct
from collections.abc import Container, Iterator
from ipaddress import IPv4Address, IPv4Interface, IPv6Address, IPv6Interface, ip_address, ip_interface
from typing import NamedTuple

from . import netlink, routing

RTM_GETADDR, RTM_GETROUTE = 22, 26
RTA_METRICS, RTA_MULTIPATH, RTAX_MTU = 8, 9, 2

Address = IPv4Interface | IPv6Interface


class Assignment(NamedTuple):
    interface: int
    address: Address
    flags: int
    scope: int


class Route(NamedTuple):
    interface: int  # that of the first hop, if it has several
    destination: Address
    is_main: bool  # it is in the main table
    gateway: IPv4Address | IPv6Address | None
    source: IPv4Address | IPv6Address | None
    metric: int
    mtu: int  # 0 if it has none of its own


def addresses(interfaces: Container[int]) -> Iterator[Assignment]:
    """Yield the addresses of these interfaces, in the kernel's order."""
    for _, body in netlink.dump(socket.NETLINK_ROUTE, RTM_GETADDR, bytes(8)):
        family, length, flags, scope, index = struct.unpack_from("=4BI", body)
        if index in interfaces and family in (socket.AF_INET, socket.AF_INET6):
            fields = netlink.attributes(body[8:])
            own = fields.get(routing.IFA_LOCAL) or fields[routing.IFA_ADDRESS]
            yield Assignment(index, ip_interface((own, length)), flags, scope)


def routes(interfaces: Container[int]) -> Iterator[Route]:
    """Yield the unicast routes over these interfaces, IPv4 first."""
    for family, anywhere in ((socket.AF_INET, bytes(4)), (socket.AF_INET6, bytes(16))):
        for _, body in netlink.dump(socket.NETLINK_ROUTE, RTM_GETROUTE, struct.pack("B11x", family)):
            fields = netlink.attributes(body[12:])
            index = _number(fields.get(routing.RTA_OIF) or fields.get(RTA_MULTIPATH, b"")[4:8])
            if (body[0], body[7]) == (family, routing.RTN_UNICAST) and index in interfaces:
                gateway, source = fields.get(routing.RTA_GATEWAY), fields.get(routing.RTA_PREFSRC)
                yield Route(
                    index,
                    ip_interface((fields.get(routing.RTA_DST, anywhere), body[1])),
                    body[4] == routing.RT_TABLE_MAIN,
                    ip_address(gateway) if gateway else None,
                    ip_address(source) if source else None,
                    _number(fields.get(routing.RTA_PRIORITY)),
                    _number(netlink.nested(body[12:], RTA_METRICS, RTAX_MTU)),
                )


def _number(value: bytes | None) -> int:
    number: int = struct.unpack("=I", value)[0] if value else 0
    return number
