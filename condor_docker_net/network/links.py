"""A job's veth, routed or bridged. We count at the host's end, which the job cannot take with it."""

import contextlib
import errno
import re
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute, NetlinkError

from ..errors import Error
from ..values import Usage
from . import namespaces

PREFIX = "cdnet"
PEER_PREFIX = "cdnin"
IFB_PREFIX = "cdnup"
GATEWAY = "169.254.1.1"
GATEWAY6 = "fe80::1"
_HOST_MAC = "02:63:64:6e:00:01"
JOB_MAC = "02:63:64:6e:00:02"  # each link is a network of its own, so all can use the same two
_PORT_MAC = "fe:ff:ff:ff:ff:ff"  # a bridge without an address of its own takes its lowest port's
JOB_NAME = "eth0"
_LOOPBACK_INDEX = 1
_CARRIER_SECONDS = 2

RT_SCOPE_LINK = 253
NUD_PERMANENT = 0x80
IFA_F_NODAD = 0x02
IN6_ADDR_GEN_MODE_NONE = "1"

# A new namespace starts with the kernel's defaults for these; the job should see what the site chose.
_INHERITED_SYSCTLS = (
    "core/somaxconn",
    "ipv4/ip_local_port_range",
    "ipv4/ip_unprivileged_port_start",
    "ipv4/ping_group_range",
    "ipv4/tcp_keepalive_intvl",
    "ipv4/tcp_keepalive_probes",
    "ipv4/tcp_keepalive_time",
    "ipv4/tcp_mtu_probing",
)
_SYSCTL = Path("/proc/sys/net")


@dataclass(frozen=True)
class Link:
    name: str
    address: str  # empty until DHCP has given one
    address6: str | None
    mtu: int
    mac: str = JOB_MAC
    prefix: int = 32
    gateway: str | None = GATEWAY
    bridge: str | None = None
    on_ovs: bool = False
    vlan: int | None = None

    @property
    def ifb(self) -> str:
        return self.name.replace(PREFIX, IFB_PREFIX, 1)

    @property
    def peer(self) -> str:
        """The job's end, for as long as it waits on the host for Docker."""
        return self.name.replace(PREFIX, PEER_PREFIX, 1)


def run_id_of(name: str) -> str | None:
    """The run that an interface of ours belongs to."""
    match = re.fullmatch(f"(?:{PREFIX}|{IFB_PREFIX})([0-9a-f]{{10}})", name)
    return match[1] if match else None


def exists(name: str) -> bool:
    return Path("/sys/class/net", name).exists()


@contextlib.contextmanager
def netlink_to(operation: str) -> Iterator[Any]:
    try:
        with IPRoute(groups=0) as netlink:
            yield netlink
    except (NetlinkError, OSError) as error:
        raise Error(f"cannot {operation}: {error}") from None


def create(link: Link, alias: str, namespace: Path | None, name_there: str = JOB_NAME) -> None:
    """Make the pair and set up the host's end. The job's end goes into the namespace, if there is one yet."""
    with netlink_to(f"make the interface {link.name}") as netlink, contextlib.ExitStack() as stack:
        peer: dict[str, object] = {"ifname": link.peer, "address": link.mac, "mtu": link.mtu}
        if namespace:
            peer |= {"ifname": name_there, "net_ns_fd": stack.enter_context(namespaces.opened(namespace))}
        mac = _PORT_MAC if link.bridge else _HOST_MAC
        netlink.link("add", ifname=link.name, kind="veth", address=mac, mtu=link.mtu, peer=peer)
        index = socket.if_nametoindex(link.name)
        _silence_ipv6(link.name, enabled=bool(link.address6))
        netlink.link("set", index=index, state="up", ifalias=alias)
        if link.bridge:
            return
        # ip address add 169.254.1.1 peer ADDRESS/32 scope link: the gateway and the route to the job in one.
        netlink.addr("add", index=index, local=link.gateway, address=link.address, prefixlen=32, scope=RT_SCOPE_LINK)
        _add_neighbour(netlink, index, link.address, JOB_MAC)
        if link.address6:
            netlink.addr("add", index=index, address=GATEWAY6, prefixlen=64, flags=IFA_F_NODAD)
            netlink.route("add", dst=f"{link.address6}/128", oif=index)
            _add_neighbour(netlink, index, link.address6, JOB_MAC)


def ensure_ifb(link: Link) -> None:
    with netlink_to(f"make the interface {link.ifb}") as netlink:
        if not exists(link.ifb):
            netlink.link("add", ifname=link.ifb, kind="ifb", mtu=link.mtu, txqlen=1000)
        _silence_ipv6(link.ifb, enabled=False)
        netlink.link("set", index=socket.if_nametoindex(link.ifb), state="up")


def raise_job_end(link: Link, namespace: Path | None) -> str:
    """Bring the job's end up as it is, on a bridge. Returns its name."""
    name = JOB_NAME if namespace else link.peer
    with namespaces.inside(namespace), netlink_to(f"bring up the job's end of {link.name}") as netlink:
        _silence_ipv6(name, enabled=False)
        netlink.link("set", index=socket.if_nametoindex(name), state="up")
    # A bridge drops a port's packets until the kernel has worked off the news of its carrier.
    deadline = time.monotonic() + _CARRIER_SECONDS
    while Path("/sys/class/net", link.name, "operstate").read_text() != "up\n" and time.monotonic() < deadline:
        time.sleep(0.005)
    return name


def configure_inside(link: Link | None, namespace: Path) -> None:
    """Make a namespace ready for its job. Without a link it gets loopback alone."""
    sysctls = {name: (_SYSCTL / name).read_text() for name in _INHERITED_SYSCTLS if (_SYSCTL / name).exists()}
    with namespaces.inside(namespace), netlink_to("set up the job's namespace") as netlink:
        for name, value in sysctls.items():
            with contextlib.suppress(OSError):
                (_SYSCTL / name).write_text(value)
        netlink.link("set", index=_LOOPBACK_INDEX, state="up")
        if not link:
            return
        index = socket.if_nametoindex(JOB_NAME)
        _silence_ipv6(JOB_NAME, enabled=bool(link.address6))
        netlink.link("set", index=index, state="up")
        netlink.addr("add", index=index, address=link.address, prefixlen=link.prefix)
        if link.gateway:
            netlink.route("add", dst=f"{link.gateway}/32", oif=index, scope=RT_SCOPE_LINK)
            netlink.route("add", dst="0.0.0.0/0", gateway=link.gateway, oif=index)
        if not link.bridge:
            _add_neighbour(netlink, index, GATEWAY, _HOST_MAC)
        if link.address6:
            netlink.addr("add", index=index, address=link.address6, prefixlen=128, flags=IFA_F_NODAD)
            netlink.route("add", dst="::/0", family=socket.AF_INET6, gateway=GATEWAY6, oif=index)
            _add_neighbour(netlink, index, GATEWAY6, _HOST_MAC)


def _add_neighbour(netlink: Any, index: int, address: str, mac: str) -> None:
    """A fixed neighbour costs the job no ARP, and is exempt from the node-wide limit on neighbours."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    netlink.neigh("add", ifindex=index, family=family, dst=address, lladdr=mac, state=NUD_PERMANENT)


def _silence_ipv6(name: str, *, enabled: bool) -> None:
    """Autoconfiguration would be charged to an idle job, and let a job advertise itself as our router."""
    directory = _SYSCTL / "ipv6/conf" / name
    if directory.exists():
        (directory / "accept_ra").write_text("0")
        (directory / "addr_gen_mode").write_text(IN6_ADDR_GEN_MODE_NONE)
        (directory / "disable_ipv6").write_text("0" if enabled else "1")


def cut(name: str) -> None:
    """Stop all traffic, so that the counters are final."""
    _change(name, "set", state="down")


def delete(name: str) -> None:
    """Safe to repeat."""
    if exists(name):
        _change(name, "del")


def _change(name: str, command: str, **changes: str) -> None:
    with netlink_to(f"change the interface {name}") as netlink:
        try:
            netlink.link(command, index=socket.if_nametoindex(name), **changes)
        except NetlinkError as error:
            if error.code != errno.ENODEV:
                raise
        except OSError:
            if exists(name):
                raise


def traffic(name: str) -> Usage | None:
    """What the host's end sent is what the job received."""
    counters = ("tx_bytes", "rx_bytes", "tx_packets", "rx_packets")
    try:
        return Usage(*(int(Path("/sys/class/net", name, "statistics", file).read_bytes()) for file in counters))
    except OSError:
        return None
