"""Links a container that a job started (a guest) to the job's namespace.

The job's namespace routes for it, as the node does for the job. So all that the container sends crosses the
job's own link, and is counted and restricted there.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Network
from pathlib import Path

from ..errors import Error
from ..values import Usage
from . import addresses, filter_counters, links, namespaces, nftables

_TABLE = "condor_docker_net"
_SUBNET = IPv4Network("198.19.255.0/24")  # seen only inside a job, so all jobs can use the same
_GATEWAY = "169.254.2.1"
_IPV4 = Path("/proc/sys/net/ipv4")


@dataclass(frozen=True)
class Port:
    protocol: str
    outer: int
    inner: int


@dataclass(frozen=True)
class Guest:
    link: links.Link
    ports: tuple[Port, ...]


def plan(endpoint: str, ports: str, others: Iterable[Guest], mtu: int) -> Guest:
    """Choose a guest's link and address, and check its `ports`, which the proxy writes as "tcp:8080:80 udp:53:53"."""
    others = list(others)
    try:
        published = [Port(kind, int(outer), int(inner)) for kind, outer, inner in (w.split(":") for w in ports.split())]
        address = addresses.next_free(_SUBNET, {other.link.address for other in others}, None)
    except ValueError:
        raise Error(f"cannot publish the ports {ports[:100]!r}") from None
    except Error:
        raise Error(f"a job can run {addresses.capacity(_SUBNET)} containers at a time") from None
    if not all(0 < number < 1 << 16 for port in published for number in (port.outer, port.inner)):
        raise Error(f"cannot publish the ports {ports[:100]!r}")
    taken = {(port.protocol, port.outer) for other in others for port in other.ports}
    for port in published:
        if port.protocol not in ("tcp", "udp") or (port.protocol, port.outer) in taken:
            raise Error(f"cannot publish port {port.outer}/{port.protocol[:9]}: it is taken, or neither TCP nor UDP")
    return Guest(links.Link(links.PREFIX + endpoint[:10], address, None, mtu, gateway=_GATEWAY), tuple(published))


def connect(namespace: Path, guest: Guest) -> None:
    """Create a guest's veth in the job's namespace. The other end waits in the node's namespace for Docker."""
    disconnect(guest)
    with namespaces.opened(namespaces.OWN) as node, namespaces.inside(namespace):
        links.create(guest.link, "a container of the job", Path(f"/proc/self/fd/{node}"), guest.link.peer)
        (_IPV4 / "ip_forward").write_text("1")
        (_IPV4 / "conf" / guest.link.name / "route_localnet").write_text("1")  # for its ports on localhost


def disconnect(guest: Guest) -> None:
    """Delete a guest's veth, if it exists. Docker has returned the container's end to the node by now."""
    links.delete(guest.link.peer)


def route(namespace: Path, guests: Iterable[Guest]) -> None:
    """Write the NAT rules for all of a job's guests in its namespace. The counters survive a rewrite."""
    ours = f'"{links.PREFIX}*"'  # all else that forwards is the job's link, or in node mode on top of it
    ports = "\n".join(
        f"{port.protocol} dport {port.outer:d} dnat ip to {guest.link.address}:{port.inner:d}"
        for guest in guests
        for port in guest.ports
    )
    text = f"""
table inet {_TABLE}
flush table inet {_TABLE}
table inet {_TABLE} {{
  counter n_in {{ }}
  counter n_out {{ }}
  chain ports {{
    {ports}
  }}
  chain arriving {{ type nat hook prerouting priority -100; fib daddr type local jump ports; }}
  chain from_job {{ type nat hook output priority -100; fib daddr type local jump ports; }}
  chain passing {{
    type filter hook forward priority 0
    iifname != {ours} ct state new ct status & dnat == 0 drop
    iifname != {ours} counter name n_in
    oifname != {ours} ct state invalid drop
    oifname != {ours} counter name n_out
  }}
  chain leaving {{
    type nat hook postrouting priority 100
    iifname {ours} oifname != {ours} masquerade
    oifname {ours} iifname {ours} ct status dnat snat ip to {_GATEWAY}
    oifname {ours} fib saddr type local ct status dnat snat ip to {_GATEWAY}
  }}
}}
"""
    with namespaces.inside(namespace):
        nftables.run(text)


def traffic(namespace: Path) -> Usage:
    """Return the guests' part of the traffic on the job's link."""
    with namespaces.inside(namespace):
        counters = filter_counters.named(nftables.NFPROTO_INET, _TABLE)
    if not counters.keys() >= {"in", "out"}:
        return Usage()
    (size_in, packets_in), (size_out, packets_out) = counters["in"], counters["out"]
    header = filter_counters.ETHERNET_HEADER
    return Usage(size_in + packets_in * header, size_out + packets_out * header, packets_in, packets_out)
