"""A job's routed veth. We count at the host's end, which the job cannot take with it."""

import contextlib
import errno
import re
import socket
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
GATEWAY = "169.254.1.1"
GATEWAY6 = "fe80::1"
_HOST_MAC = "02:63:64:6e:00:01"
JOB_MAC = "02:63:64:6e:00:02"  # each link is a network of its own, so all can use the same two
_JOB_NAME = "eth0"
_LOOPBACK_INDEX = 1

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
    address: str
    address6: str | None
    mtu: int

    @property
    def peer(self) -> str:
        """The job's end, for as long as it waits on the host for Docker."""
        return self.name.replace(PREFIX, PEER_PREFIX, 1)


def is_job_link(name: str) -> bool:
    return re.fullmatch(PREFIX + "[0-9a-f]{10}", name) is not None


def exists(name: str) -> bool:
    return Path("/sys/class/net", name).exists()


@contextlib.contextmanager
def _netlink(operation: str) -> Iterator[Any]:
    try:
        with IPRoute(groups=0) as netlink:
            yield netlink
    except (NetlinkError, OSError) as error:
        raise Error(f"cannot {operation}: {error}") from None


def create(link: Link, alias: str, namespace: Path | None) -> None:
    """Make the pair and set up the host's end; with a namespace, put the job's end there, ready for use."""
    with _netlink(f"make the interface {link.name}") as netlink, contextlib.ExitStack() as stack:
        peer: dict[str, object] = {"ifname": link.peer, "address": JOB_MAC, "mtu": link.mtu}
        if namespace:
            peer |= {"ifname": _JOB_NAME, "net_ns_fd": stack.enter_context(namespaces.opened(namespace))}
        netlink.link("add", ifname=link.name, kind="veth", address=_HOST_MAC, mtu=link.mtu, peer=peer)
        index = socket.if_nametoindex(link.name)
        _silence_ipv6(link.name, enabled=bool(link.address6))
        netlink.link("set", index=index, state="up", ifalias=alias)
        # ip address add 169.254.1.1 peer ADDRESS/32 scope link: the gateway and the route to the job in one.
        netlink.addr("add", index=index, local=GATEWAY, address=link.address, prefixlen=32, scope=RT_SCOPE_LINK)
        _add_neighbour(netlink, index, link.address, JOB_MAC)
        if link.address6:
            netlink.addr("add", index=index, address=GATEWAY6, prefixlen=64, flags=IFA_F_NODAD)
            netlink.route("add", dst=f"{link.address6}/128", oif=index)
            _add_neighbour(netlink, index, link.address6, JOB_MAC)
    if namespace:
        _configure_inside(link, namespace)


def _configure_inside(link: Link, namespace: Path) -> None:
    sysctls = {name: (_SYSCTL / name).read_text() for name in _INHERITED_SYSCTLS if (_SYSCTL / name).exists()}
    with namespaces.inside(namespace), _netlink(f"set up the job's end of {link.name}") as netlink:
        for name, value in sysctls.items():
            with contextlib.suppress(OSError):
                (_SYSCTL / name).write_text(value)
        index = socket.if_nametoindex(_JOB_NAME)
        _silence_ipv6(_JOB_NAME, enabled=bool(link.address6))
        netlink.link("set", index=_LOOPBACK_INDEX, state="up")
        netlink.link("set", index=index, state="up")
        netlink.addr("add", index=index, address=link.address, prefixlen=32)
        netlink.route("add", dst=f"{GATEWAY}/32", oif=index, scope=RT_SCOPE_LINK)
        netlink.route("add", dst="0.0.0.0/0", gateway=GATEWAY, oif=index)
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
    _change(name, "del")


def _change(name: str, command: str, **changes: str) -> None:
    with _netlink(f"change the interface {name}") as netlink:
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
