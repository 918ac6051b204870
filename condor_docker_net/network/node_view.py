"""Gives a job's namespace the node's interface names, MAC addresses, IP addresses and routes, for `node` mode.

Each of the node's addresses has a private stand-in on the job's link, and the namespace translates between the two.
So the node routes, counts and restricts the job as it does one behind NAT. The uplink's name goes to the job's end
of the link. Any other interface that has an address is a macvlan on that, and one without is an IFB device.
"""

import errno
import socket
from collections.abc import Container, Iterator
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path

from ..errors import explained
from ..kernel.system import read_small, try_write
from . import links, listings, namespaces, nftables, own_name, routing, sysctls
from .links import Link
from .listings import Address
from .nftables import chain

IFA_F_TEMPORARY, IFA_F_DADFAILED, IFA_F_DEPRECATED = 0x01, 0x08, 0x20
MAX_ADDRESSES = 32
_MAX_ROUTES = 256
_LEAVING_MARK = "0x63646e02"
_TRANSPORT = "meta l4proto { tcp, udp }"


@dataclass(frozen=True)
class Interface:
    name: str
    mac: str | None  # None unless it is Ethernet's kind
    mtu: int
    is_up: bool
    addresses: tuple[Address, ...]  # of two that suit a destination equally, the node picks the earlier
    deprecated: frozenset[Address] = frozenset()

    @property
    def routable(self) -> list[Address]:
        return [one for one in self.addresses if not one.ip.is_loopback and (one.version == 4 or not one.is_link_local)]


@dataclass(frozen=True)
class Route:
    destination: Address
    interface: str
    source: str | None
    metric: int


@dataclass(frozen=True)
class View:
    interfaces: tuple[Interface, ...]  # the uplink first
    routes: tuple[Route, ...]

    def wearers(self, *, ipv6: bool) -> dict[str, str]:
        """Map each address that a job is to have to the MAC address of the job's interface that receives for it."""
        macs = self.macs()
        found = ((one, macs[each.name]) for each in self.interfaces for one in each.routable)
        return dict([(str(one.ip), mac) for one, mac in found if ipv6 or one.version == 4][:MAX_ADDRESSES])

    def macs(self) -> dict[str, str]:
        """Return the MAC address of each interface that carries traffic. Those must differ, unlike a VLAN's."""
        macs: dict[str, str] = {}
        for each in (each for each in self.interfaces if each.name != "lo" and (each.routable or not macs)):
            is_usable = each.mac and each.mac not in macs.values()
            macs[each.name] = str(each.mac) if is_usable else f"02:63:64:6e:01:{len(macs) % 256:02x}"
        return macs | {"lo": next(iter(macs.values()))}


def survey(uplink: str | None, left_out: Container[str]) -> View:
    names = {index: name for index, name in socket.if_nameindex() if not name.startswith(links.OUR_PREFIXES)}
    addresses: dict[int, dict[Address, int]] = {}  # with their flags
    for index, address, flags, _ in listings.addresses(names):
        if not flags & IFA_F_DADFAILED:
            addresses.setdefault(index, {})[address] = flags
    interfaces = [_describe(name, addresses.get(index, {})) for index, name in names.items() if name not in left_out]
    interfaces = [each for each in interfaces if each.routable or not each.name.startswith("veth")]  # containers'
    interfaces.sort(key=lambda each: (each.name == "lo", each.name != uplink, not each.routable))
    if not interfaces[1:]:
        interfaces.insert(0, Interface(links.JOB_NAME, None, 0, True, ()))
    routes = sorted(_routes(names, addresses), key=lambda route: route.destination.network.prefixlen)
    return View(tuple(interfaces), tuple(routes[:_MAX_ROUTES]))


def _describe(name: str, addresses: dict[Address, int]) -> Interface:
    mtu, flags = (int(read_small(f"/sys/class/net/{name}/{file}") or "0", 0) for file in ("mtu", "flags"))
    # A program cannot add a temporary address, so the order has to express whether the node prefers those.
    prefers_temporary = int(read_small(f"{sysctls.ROOT}/ipv6/conf/{name}/use_tempaddr") or "0") >= 2
    temporary = {one for one in addresses if one.version == 6 and addresses[one] & IFA_F_TEMPORARY}
    ranked = sorted(addresses, key=lambda one: (one.version, (one in temporary) != prefers_temporary))
    deprecated = frozenset(one for one in addresses if addresses[one] & IFA_F_DEPRECATED)
    return Interface(name, links.mac_of(name), mtu, bool(flags & routing.IFF_UP), tuple(ranked), deprecated)


def _routes(names: dict[int, str], addresses: dict[int, dict[Address, int]]) -> Iterator[Route]:
    """Yield the main table's routes, each with the source address that the node would choose if it names none."""
    for route in listings.routes(names):
        sources = [route.source] if route.source else []
        if route.gateway and route.gateway.version == 4:
            sources += [one.ip for one in addresses.get(route.interface, ()) if route.gateway in one.network]
        if route.is_main and (route.destination.version == 4 or not route.destination.is_link_local):
            yield Route(route.destination, names[route.interface], str(sources[0]) if sources else None, route.metric)


def furnish(namespace: Path, link: Link, view: View) -> None:
    """Set up a namespace that has only the job's end of its link."""
    with explained("cannot give the job the node's addresses"):
        sysctls.inherit(namespace)
        with namespaces.inside(namespace):
            macs, worn = view.macs(), {each.address for each in link.stand_ins}
            has_ipv6 = any(":" in address for address in worn)
            for interface in view.interfaces:
                _add_interface(interface, link, macs.get(interface.name), worn, has_ipv6=has_ipv6)
            carriers = {each.name for each in view.interfaces if each.name in macs and each.is_up} - {"lo"}
            for route in view.routes:
                if (has_ipv6 or route.destination.version == 4) and route.source in (None, *worn):
                    _add_route(route, route.interface if route.interface in carriers else link.job_name)
            nftables.run("".join(_rules(link, version) for version in nftables.FAMILIES))


def _add_interface(interface: Interface, link: Link, mac: str | None, worn: set[str], *, has_ipv6: bool) -> None:
    name = interface.name
    if name not in ("lo", link.job_name):
        parent, mtu = socket.if_nametoindex(link.job_name), min(interface.mtu, link.mtu)
        idle = routing.add_ifb(name, interface.mtu, interface.mac)  # which carries nothing
        links.change(routing.add_macvlan(name, mac, mtu, parent) if mac else idle)
    index, addresses = socket.if_nametoindex(name), interface.routable
    if name != "lo":
        links.silence_ipv6(name, enabled=has_ipv6)
        addresses = [one for one in interface.addresses if has_ipv6 or one.version == 4]
        # Packets from the node and its other jobs have one of the job's own addresses as their source.
        for setting, value in (("accept_local", "1"), ("rp_filter", "2")):
            try_write(f"{sysctls.ROOT}/ipv4/conf/{name}/{setting}", value)
    requests = [routing.set_state(name, up=interface.is_up or name == link.job_name)]
    # The kernel puts a new IPv4 address last in its list, and a new IPv6 address first.
    for one in [one for one in addresses if one.version == 4] + [one for one in addresses[::-1] if one.version == 6]:
        if str(one.ip) in worn or one not in interface.routable:
            request = routing.add_address(index, str(one.ip), one.network.prefixlen, with_route=False)
            requests.append(routing.deprecated(request) if one in interface.deprecated else request)
    for gateway in (links.GATEWAY, links.GATEWAY6)[: 1 + has_ipv6] if mac and name != "lo" else ():
        requests.append(routing.add_neighbour(index, gateway, links.HOST_MAC))
        requests += [routing.add_host_route(index, gateway)] * (name == link.job_name)
    links.change(*requests)


def _add_route(route: Route, interface: str) -> None:
    gateway, index = own_name.GATEWAYS[route.destination.version], socket.if_nametoindex(interface)
    request = routing.add_route(index, route.destination.network, gateway, route.source, route.metric)
    links.change(request, tolerated=errno.EEXIST)  # two routes may differ only in their gateways


def _rules(link: Link, version: int) -> str:
    """Return the namespace's table for one IP version.

    What the job sends to one of its addresses goes over its loopback untracked. If none of its sockets wants the
    packet, it is meant for the node or another job: a copy leaves by the link, and is tracked and translated then.
    """
    ip, clamp = nftables.FAMILIES[version], own_name.clamp(version, link.mtu)
    if not (pairs := [each for each in link.stand_ins if ip_address(each.address).version == version]):
        return ""
    own = f"{ip} daddr {{ {', '.join(each.address for each in pairs)} }}"
    errors = "icmp type destination-unreachable" if version == 4 else "icmpv6 type destination-unreachable"
    send = f'meta mark set {_LEAVING_MARK} dup to {own_name.GATEWAYS[version]} device "{link.job_name}" drop'
    arriving = [f"iif != lo {clamp}", *(f"iif lo {own} {what} goto leaving" for what in (_TRANSPORT, errors))]
    # Setting the zone is the one way to have an untracked packet tracked again.
    sending = [f"meta mark {_LEAVING_MARK} ct zone set 0 accept", f"oif lo {own} notrack"]
    outward = [
        "oif lo accept",
        f'oifname "{links.PREFIX}*" accept',  # to a container of the job's
        f"snat to {ip} saddr map {_map((each.address, each.private) for each in pairs)}",
        f"snat to {pairs[0].private}",
    ]
    inward = f"dnat to {ip} daddr map {_map((each.private, each.address) for each in pairs)}"
    parts = [
        chain("leaving", [own_name.WANTED, clamp, send]),
        chain("arriving", arriving, "prerouting", -300),
        chain("sending", sending, "output", -300),
        chain("inward", [inward], "prerouting", -101, "nat"),
        chain("outward", outward, "postrouting", 99, "nat"),
    ]
    return nftables.rewritten(ip, own_name.TABLE, parts)


def _map(pairs: Iterator[tuple[str, str]]) -> str:
    return "{ " + ", ".join(f"{key} : {value}" for key, value in pairs) + " }"
