"""Manages a job's veth pair, routed or bridged. Traffic is counted at the host's end, which outlives the job."""

import contextlib
import errno
import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Error, explained
from ..kernel.system import read_small, try_write
from ..values import Usage
from . import namespaces, netlink, routing, sysctls

PREFIX = "cdnet"
PEER_PREFIX = "cdnin"
IFB_PREFIX = "cdnup"
OUR_PREFIXES = (PREFIX, PEER_PREFIX, IFB_PREFIX)
GATEWAY = "169.254.1.1"
GATEWAY6 = "fe80::1"
HOST_MAC = "02:63:64:6e:00:01"
_JOB_MAC = "02:63:64:6e:00:02"  # each link is a network of its own, so any address will do
PORT_MAC = "fe:ff:ff:ff:ff:ff"  # a bridge without an address of its own takes its lowest port's
JOB_NAME = "eth0"
_DOOMED_GROUP = 0x63646E00  # "cdn"; a group of interfaces that only we use
NODE_MODE_GROUP = 0x63646E01
_deleting = threading.Lock()
_CARRIER_SECONDS = 2

IN6_ADDR_GEN_MODE_NONE = "1"


@dataclass(frozen=True)
class StandIn:
    """In node mode, the private address that stands for one of the node's on the job's link."""

    address: str
    private: str
    mac: str  # of the job's interface that has the address


@dataclass(frozen=True)
class Link:
    name: str
    address: str  # empty until DHCP has given one
    address6: str | None
    mtu: int
    mac: str = _JOB_MAC
    prefix: int = 32
    gateway: str | None = GATEWAY
    bridge: str | None = None
    on_ovs: bool = False
    vlan: int | None = None
    job_name: str = JOB_NAME
    stand_ins: tuple[StandIn, ...] = ()
    node_addresses: tuple[str, ...] = ()  # under NAT, those that a vanilla job reaches through its own

    @property
    def meant_for_node(self) -> dict[str, str]:
        """The node's address for each of the job's own that leads there."""
        pairs = ((self.address6 if ":" in node else self.address, node) for node in self.node_addresses)
        return {own: node for own, node in pairs if own}

    @property
    def neighbours(self) -> dict[str, str]:
        """The MAC address for each address that the job has on this link."""
        own = {address: self.mac for address in (self.address, self.address6) if address}
        return own | {each.private: each.mac for each in self.stand_ins}

    @property
    def ifb(self) -> str:
        return self.name.replace(PREFIX, IFB_PREFIX, 1)

    @property
    def gateway6(self) -> str | None:
        return GATEWAY6 if self.address6 else None

    @property
    def peer(self) -> str:
        """The name of the job's end while it waits in the host's namespace for Docker."""
        return self.name.replace(PREFIX, PEER_PREFIX, 1)


def run_id_of(name: str) -> str | None:
    """Return the run id in the name of a job's veth or IFB device, or None for any other interface."""
    match = re.fullmatch(f"(?:{PREFIX}|{IFB_PREFIX})([0-9a-f]{{10}})", name)
    return match[1] if match else None


def exists(name: str) -> bool:
    return os.path.exists(f"/sys/class/net/{name}")


def mac_of(name: str) -> str | None:
    """Return an interface's MAC address, unless it has none that an Ethernet interface could have."""
    text = (read_small(f"/sys/class/net/{name}/address") or "").strip()
    return text if len(text) == len(HOST_MAC) and text.strip("0:") and not int(text[:2], 16) & 1 else None


@contextlib.contextmanager
def netlink_to(operation: str) -> Iterator[Any]:
    """Yield a pyroute2 connection, for the rarer operations. It cannot be used in a running event loop's thread."""
    from pyroute2 import IPRoute, NetlinkError  # which most nodes never need, and is large

    with explained(f"cannot {operation}", also=NetlinkError), IPRoute(groups=0) as connection:
        yield connection


def change(*requests: netlink.Request, tolerated: int = 0) -> None:
    netlink.change(socket.NETLINK_ROUTE, requests, tolerated)


def create(link: Link, alias: str, namespace: Path | None, name_there: str | None = None) -> None:
    """Make the pair and set up the host's end. The job's end goes into the namespace, if there is one yet."""
    with explained(f"cannot make the interface {link.name}"), contextlib.ExitStack() as stack:
        target = stack.enter_context(namespaces.opened(namespace)) if namespace else None
        mac = PORT_MAC if link.bridge else HOST_MAC
        peer = (name_there or link.job_name) if namespace else link.peer
        change(routing.add_veth(link.name, mac, peer, link.mac, link.mtu, target))
        index = socket.if_nametoindex(link.name)
        silence_ipv6(link.name, enabled=bool(link.address6))
        requests = [routing.set_state(link.name, up=True, alias=alias)]
        if link.stand_ins:
            requests.append(routing.set_group(link.name, NODE_MODE_GROUP))
        if link.gateway and not link.bridge:  # the gateway and the route to the job in one
            requests.append(routing.add_address(index, link.gateway, 32, peer=link.address))
            requests += [routing.add_address(index, GATEWAY6, 64)] * bool(link.address6)
            requests += (routing.add_host_route(index, other) for other in link.neighbours if other != link.address)
            requests += (routing.add_neighbour(index, *neighbour) for neighbour in link.neighbours.items())
        change(*requests)
        # Or a UDP server on all of the node's addresses would answer from the gateway's, which the job did not call.
        if node := link.meant_for_node.get(link.address):
            change(routing.prefer_source(index, link.address, node), tolerated=errno.EINVAL)


def ensure_ifb(name: str, mtu: int) -> None:
    with explained(f"cannot make the interface {name}"):
        change(routing.add_ifb(name, mtu), tolerated=errno.EEXIST)
        silence_ipv6(name, enabled=False)
        change(routing.set_state(name, up=True))


def raise_job_end(link: Link, namespace: Path | None) -> str:
    """Bring a bridged job's end up without an address, wait for the carrier, and return that end's name."""
    name = JOB_NAME if namespace else link.peer
    with explained(f"cannot bring up the job's end of {link.name}"), namespaces.inside(namespace):
        silence_ipv6(name, enabled=False)
        change(routing.set_state(name, up=True))
    # A bridge drops a port's packets until the kernel has processed the change of its carrier.
    deadline = time.monotonic() + _CARRIER_SECONDS
    while read_small(f"/sys/class/net/{link.name}/operstate") != "up\n" and time.monotonic() < deadline:
        time.sleep(0.005)
    return name


def configure_inside(link: Link | None, namespace: Path) -> None:
    """Give a namespace the node's sysctls, loopback and, if there is a link, its addresses and routes."""
    with explained("cannot set up the job's namespace"):
        sysctls.inherit(namespace)
        with namespaces.inside(namespace):
            change(routing.set_state("lo", up=True), *(_job_end(link) if link else ()))


def _job_end(link: Link) -> Iterator[netlink.Request]:
    index = socket.if_nametoindex(JOB_NAME)
    silence_ipv6(JOB_NAME, enabled=bool(link.address6))
    yield routing.set_state(JOB_NAME, up=True)
    yield routing.add_address(index, link.address, link.prefix)
    if link.gateway:
        yield routing.add_host_route(index, link.gateway)
        yield routing.add_default_route(index, link.gateway)
    if not link.bridge:
        yield routing.add_neighbour(index, GATEWAY, HOST_MAC)
    if link.address6:
        yield routing.add_address(index, link.address6, 128)
        yield routing.add_default_route(index, GATEWAY6)
        yield routing.add_neighbour(index, GATEWAY6, HOST_MAC)


def silence_ipv6(name: str, *, enabled: bool) -> None:
    """Turn off IPv6 autoconfiguration, which would be charged to an idle job and let a job pose as our router."""
    settings = {"accept_ra": "0", "addr_gen_mode": IN6_ADDR_GEN_MODE_NONE, "disable_ipv6": "0" if enabled else "1"}
    if os.path.exists(directory := f"{sysctls.ROOT}/ipv6/conf/{name}"):
        for setting, value in settings.items():
            if not try_write(f"{directory}/{setting}", value):
                raise Error(f"cannot set {directory}/{setting}")


def cut(name: str) -> None:
    """Take an interface down, so that its counters are final."""
    with explained(f"cannot take down the interface {name}"):
        change(routing.set_state(name, up=False), tolerated=errno.ENODEV)


def delete(*names: str) -> None:
    """Delete those of the interfaces that exist. Threads share one deletion: many take no longer than one."""
    with explained(f"cannot delete the interface {names[0]}"):
        if present := list(filter(exists, names)):
            change(*(routing.set_group(name, _DOOMED_GROUP) for name in present), tolerated=errno.ENODEV)
            with _deleting:
                if any(map(exists, present)):
                    change(routing.delete_group(_DOOMED_GROUP), tolerated=errno.ENODEV)


def traffic(name: str) -> Usage | None:
    """Return a job's traffic, or None if its link is gone. What the host's end sent is what the job received."""
    counters = ("tx_bytes", "rx_bytes", "tx_packets", "rx_packets")
    texts = [text for file in counters if (text := read_small(f"/sys/class/net/{name}/statistics/{file}"))]
    return Usage(*map(int, texts)) if len(texts) == len(counters) else None
