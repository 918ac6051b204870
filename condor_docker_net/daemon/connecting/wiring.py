"""The parts of a run's network, for vanilla and Docker jobs alike."""

import asyncio
import logging
import socket
from ipaddress import IPv4Network, IPv6Network, ip_address
from pathlib import Path

from ...cgroups.layout import UNIFIED
from ...errors import Error
from ...network import (
    addresses,
    bridges,
    filters,
    firewall,
    forwarding,
    hostnames,
    iptables,
    links,
    relay,
    socket_counters,
)
from ...values import Usage
from .. import journal
from ..counting import meter
from ..node import Node
from ..run import Run
from . import bridging, enforcing

log = logging.getLogger(__name__)

_DNS_PORT = 53
_PAUSE_SECONDS = 60


async def reserve_link(node: Node, run: Run) -> None:
    """Decided and journalled before anything is made, so that a crash leaves nothing unaccounted for."""
    if run.mode == "bridge":
        run.link = await bridging.plan_link(node, run)
        return
    address = node.last_address = addresses.next_free(node.settings.subnet, node.addresses, node.last_address)
    address6 = addresses.ipv6_twin(address, node.settings.subnet6) if node.wants_ipv6 else None
    run.link = links.Link(run.link_name, address, address6, node.settings.mtu or node.uplink.mtu)


async def make_link(node: Node, run: Run, namespace: Path | None) -> links.Link:
    """Replaces the link that an interrupted attempt or an earlier container left, and keeps its totals."""
    link = run.link
    assert link
    if run.link_ready:
        meter.read_traffic(run)
        traffic = links.traffic(link.name)
        usage = run.earlier_links + traffic if traffic else run.usage
        run.earlier_links = Usage(usage.network_in, usage.network_out, usage.packets_in, usage.packets_out)
        run.link_ready = False
        journal.save(run)
    if links.exists(link.name):
        await asyncio.to_thread(delete_link, run)
    await asyncio.to_thread(links.create, link, f"job {run.job}", namespace)
    try:
        await enforcing.apply(run)
    except Error as error:  # the node's fault, such as a kernel module that it lacks
        node.problems.set_for(_PAUSE_SECONDS, "policy", f"cannot enforce a job's network policy: {error}")
        raise
    if link.bridge:
        if link.bridge not in node.bridges:
            node.bridges.add(link.bridge)
            await ensure_firewall(node)
        await bridging.join(node, run)
    assert run.link  # perhaps with an address now
    if namespace:
        await asyncio.to_thread(links.configure_inside, run.link, namespace)
    run.link_ready = True
    journal.save(run)
    return run.link


def delete_link(run: Run) -> None:
    """Safe to repeat."""
    if run.link:
        links.delete(run.link.name, run.link.ifb)
        if run.filtered:
            filters.delete(run.link.name)
        bridges.detach(run.link)


def count_at_sockets(node: Node, run: Run) -> None:
    """For a job that has no link of ours."""
    if run.mode == "host":
        run.host_address = node.uplink.address
    if unapplied := run.network_rules:
        run.add_gap(f"not applied in {run.mode} mode: {', '.join(unapplied)}")
    if UNIFIED not in node.layout.mounts:
        run.add_gap("traffic without a namespace is counted only where cgroup v2 is mounted")
    elif not run.socket_map:
        parent = node.parent(run)
        parent.make(UNIFIED)
        try:
            run.socket_map = socket_counters.attach(parent.directory(UNIFIED))
        except Error as error:
            run.add_gap(str(error))


def open_loopback(run: Run, namespace: Path) -> None:
    """Offer, on the job's own loopback, those of the node's loopback services that it may use."""
    targets = [(host, port) for port in run.loopback_ports for host in ("127.0.0.1", "::1")]
    if not run.is_container and run.link:  # Docker has a relay of its own for DNS
        targets += [(server, _DNS_PORT) for server in hostnames.loopback_resolvers()]
    wanted = {(target, kind) for target in targets for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)}
    if run.chirp and ip_address(run.chirp.host).is_loopback:
        wanted.add(((run.chirp.host, run.chirp.port), socket.SOCK_STREAM))
    for target, kind in wanted:
        try:
            # A client that tries ::1 first must be refused there, not accepted and dropped, if only IPv4 serves.
            if target[0] != "::1" or target[1] == _DNS_PORT or _is_served(target, kind):
                run.relays.serve(relay.listen(target, kind, namespace), target)
        except OSError as error:
            log.warning("%s: cannot offer %s port %d: %s", run, *target, error)


def _is_served(target: relay.Address, kind: socket.SocketKind) -> bool:
    table = Path("/proc/net", "tcp6" if kind == socket.SOCK_STREAM else "udp6")
    rows = map(str.split, table.read_text().splitlines()[1:]) if table.exists() else ()
    return any(row[1].endswith(f":{target[1]:04X}") and row[2].endswith(":0000") for row in rows)


def open_services(run: Run) -> None:
    """Hold a port of the node's for each service. The firewall forwards it; we serve only local callers."""
    if not run.link or run.link.bridge:
        return
    for service, port in run.services.items():
        listener = relay.listen(("0.0.0.0", run.host_ports.get(service, 0)), socket.SOCK_STREAM, None)
        run.host_ports[service] = listener.getsockname()[1]
        run.relays.serve(listener, (run.link.address, port))


async def ensure_firewall(node: Node) -> None:
    async with node.firewall_lock:
        subnets: list[IPv4Network | IPv6Network] = [
            node.settings.subnet,
            *([node.settings.subnet6] if node.wants_ipv6 else []),
        ]
        published = [
            (port, run.link.address, run.services[service])
            for run in node.runs.values()
            for service, port in run.host_ports.items()
            if run.link and run.ended is None
        ]

        def apply() -> None:
            closed = [(f"ipv{net.version}", tuple(forwarding.ensure(f"ipv{net.version}"))) for net in subnets]
            # A subnet that overlaps the site's is never used, and must not be walled off.
            ours = () if "subnet" in node.problems else tuple(map(str, subnets))
            bridged = bridges.among(name for _, names in closed for name in names)
            if node.firewall.ensure(firewall.Plan(ours, tuple(closed), tuple(published), bridged)):
                log.info("firewall rules applied")
            for subnet in subnets:
                iptables.ensure("iptables" if subnet.version == 4 else "ip6tables", bool(node.bridges))

        try:
            await asyncio.to_thread(apply)
        except (Error, OSError) as error:
            node.problems.set("firewall", f"cannot set up NAT for jobs: {error}")
        else:
            node.problems.set("firewall", None)
