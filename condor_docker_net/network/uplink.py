"""Surveys the node's own network: its MTU, address, routes, speed and IPv6."""

import socket
import sys
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_network

from pyroute2 import IPRoute

from ..kernel.system import read_small
from .links import OUR_PREFIXES, PREFIX, mac_of
from .routing import RT_SCOPE_UNIVERSE, RT_TABLE_MAIN, RTM_DELLINK, RTM_NEWLINK, RTN_UNICAST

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
    names = dict(socket.if_nameindex())
    routes = []
    defaults = []
    with IPRoute(groups=0) as netlink:
        for family in (socket.AF_INET, socket.AF_INET6):
            for route in netlink.route("dump", family=family):
                index = route.get("oif") or next((hop["oif"] for hop in route.get("multipath") or ()), None)
                name = names.get(index or 0, "")
                if route["type"] != RTN_UNICAST or not name or name.startswith(PREFIX):
                    continue
                if route["dst_len"] > 1:  # VPNs override the default route with two /1
                    routes.append((ip_network((route.get("dst"), route["dst_len"]), strict=False), name))
                elif route.get("table") == RT_TABLE_MAIN:
                    metrics = route.get("metrics")
                    limit = metrics.get("RTAX_MTU") if metrics else None
                    defaults.append((family, route.get("priority") or 0, index, limit or 0))
        own6 = (IPv6Address(entry.get("address")) for entry in netlink.addr("dump", family=socket.AF_INET6))
        has_global = any(address in _GLOBAL6 for address in own6)
        mac = next(filter(None, (mac_of(name) for name in names.values() if not name.startswith(OUR_PREFIXES))), None)
        if not defaults:
            return Uplink(routes=tuple(routes), mac=mac, has_global_ipv6=has_global)
        family, _, index, limit = min(defaults)
        (link,) = netlink.link("get", index=index)
        addresses = netlink.addr("dump", index=index, family=family)
        usable = [entry.get("address") for entry in addresses if entry["scope"] == RT_SCOPE_UNIVERSE]
    has_ipv6 = any(entry[0] == socket.AF_INET6 for entry in defaults)
    name, mtu = names[index or 0], limit or link.get("mtu")
    speed = int(read_small(f"/sys/class/net/{name}/speed") or 0)  # virtual cards say -1
    own = name, mac_of(name) or mac, has_global
    return Uplink(mtu, next(iter(usable), None), has_ipv6, tuple(routes), max(speed, 0) or None, *own)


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
