"""Surveys the node's own network: its MTU, address, routes, speed and IPv6."""

import socket
import sys
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network

from ..kernel.system import read_small
from . import listings
from .links import OUR_PREFIXES, mac_of
from .routing import RT_SCOPE_UNIVERSE, RT_TABLE_MAIN, RTM_DELLINK, RTM_NEWLINK

NOTICES = socket.NETLINK_ROUTE, 0x1 | 0x40 | 0x400  # RTMGRP_LINK, RTMGRP_IPV4_ROUTE and RTMGRP_IPV6_ROUTE
ASSUMED_MEGABITS = 1000
_JUST_UNDER = 0.95
_BENCHMARKING6 = IPv6Network("2001:2:0:6364::/64")  # like 198.18.0.0/15, it is never routed on the Internet
_UNIQUE_LOCAL6 = IPv6Network("fd63:646e:6574::/64")
_GLOBAL6 = IPv6Network("2000::/3")


@dataclass(frozen=True)
class Uplink:
    mtu: int = 1500  # Ethernet's
    address: str | None = None
    has_ipv6: bool = False
    routes: tuple[tuple[IPv4Network | IPv6Network, str], ...] = ()  # all but default routes and our own
    speed: int | None = None  # Mb/s
    name: str | None = None  # of the default route's interface
    mac: str | None = None  # of that interface, or else of the first that has one
    has_global_ipv6: bool = False  # unlike a unique-local address

    def subnet6(self, knob: IPv6Network | None) -> IPv6Network:
        """Return the jobs' IPv6 subnet. A program prefers IPv6 only if its own address is of its peer's kind."""
        return knob or (_BENCHMARKING6 if self.has_global_ipv6 else _UNIQUE_LOCAL6)

    def limit(self, knob: float | None) -> float:
        """Return a limit for the node. `auto` is just under the speed, so that the queue forms here, and is ours."""
        return _JUST_UNDER * (self.speed or ASSUMED_MEGABITS) if knob is None else knob

    def gives_ipv6(self, knob: bool | None) -> bool:
        return self.has_ipv6 if knob is None else knob

    def clashes(self, subnet: IPv4Network, subnet6: IPv6Network | None) -> list[str]:
        return [
            f"{knob} {ours} overlaps the route to {route} on {interface}; choose another and reconfigure"
            for knob, ours in (("DOCKER_NET_SUBNET", subnet), ("DOCKER_NET_SUBNET6", self.subnet6(subnet6)))
            for route, interface in self.routes
            if route.version == ours.version and route.overlaps(ours)
        ][:2]


def survey() -> Uplink:
    names = {index: name for index, name in socket.if_nameindex() if not name.startswith(OUR_PREFIXES)}
    addresses, found = list(listings.addresses(names)), list(listings.routes(names))
    # VPNs override the default route with two /1.
    routes = tuple((one.destination.network, names[one.interface]) for one in found if _length(one) > 1)
    defaults = [one for one in found if _length(one) <= 1 and one.is_main]
    has_global = any(one.address in _GLOBAL6 for one in addresses)
    mac = next(filter(None, map(mac_of, names.values())), None)
    if not defaults:
        return Uplink(routes=routes, mac=mac, has_global_ipv6=has_global)
    best = min(defaults, key=lambda one: (one.destination.version, one.metric, one.interface, one.mtu))
    name, wanted = names[best.interface], (best.interface, best.destination.version, RT_SCOPE_UNIVERSE)
    usable = (str(one.address.ip) for one in addresses if (one.interface, one.address.version, one.scope) == wanted)
    has_ipv6 = any(one.destination.version == 6 for one in defaults)
    mtu = best.mtu or int(read_small(f"/sys/class/net/{name}/mtu") or Uplink.mtu)
    speed = int(read_small(f"/sys/class/net/{name}/speed") or 0)  # virtual cards say -1
    own = name, mac_of(name) or mac, has_global
    return Uplink(mtu, next(usable, None), has_ipv6, routes, max(speed, 0) or None, *own)


def _length(route: listings.Route) -> int:
    return route.destination.network.prefixlen


def traffic(uplink: Uplink) -> list[int] | None:
    """Return the bytes that the uplink has received and sent, or None if there is none."""
    texts = [read_small(f"/sys/class/net/{uplink.name}/statistics/{way}_bytes") for way in ("rx", "tx")]
    return [int(text or 0) for text in texts] if all(texts) else None


def concerns_node(notice: bytes) -> bool:
    """Return False for the many notices that our own links cause. It only peeks, because parsing is too slow."""
    kind = int.from_bytes(notice[4:6], sys.byteorder)
    if kind in (RTM_NEWLINK, RTM_DELLINK):
        return not any(prefix.encode() in notice for prefix in OUR_PREFIXES)
    # struct rtmsg follows the header: family, dst_len, src_len, tos, table. Our routes are to single hosts.
    family, length, table = notice[16], notice[17], notice[20]
    is_ours = length == 32 if family == socket.AF_INET else length == 128 or b"\xfe\x80" + bytes(14) in notice
    return table == RT_TABLE_MAIN and not is_ours
