"""The run's veth pair and its address. We count at the node's end, which is still there when the job has gone."""

import asyncio
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from ipaddress import ip_address
from pathlib import Path

from ... import attributes, paths
from ...errors import Error
from ...kernel.system import replace_file
from ...logs import log
from ...network import (
    addresses,
    bridges,
    connection_limits,
    conntrack,
    filter_counters,
    hostnames,
    links,
    namespaces,
    node_view,
    own_name,
)
from ...values import NO_TRAFFIC, Usage
from .. import Details, NodeNetwork, Part, Run, Runs
from .bridge import Bridge
from .namespace import Namespace
from .traffic_policy import TrafficPolicy

_DRAIN_SECONDS = 60
_STALLED_SECONDS = 5
_PATIENT = (socket.IPPROTO_TCP, socket.IPPROTO_UDP)


def _taken(runs: Runs) -> set[str]:
    """Return the addresses that runs hold, and the IPv4 twins of those."""
    held = {address for each in runs.parts(Link) if each.record.link for address in each.record.link.neighbours}
    return held.union(map(addresses.ipv4_twin, held))


def _forget_connections(runs: Runs) -> None:
    """Take the connections of released runs out of the kernel's table, where their long timeouts would keep them."""
    subnets = runs.node.shared(NodeNetwork).subnets if "subnet" not in runs.node.problems else []
    flows = list(conntrack.current())
    taken = _taken(runs)  # afterwards, so that it has every run that those flows can belong to
    ends = {end.address for flow in flows for end in (flow.caller, flow.callee)}
    ours = (one for one in map(ip_address, ends) if any(one in subnet for subnet in subnets))
    stale = {one.packed for one in ours if str(one) not in taken}
    for flow in flows:
        if flow.protocol in _PATIENT and not stale.isdisjoint((flow.caller.address, flow.callee.address)):
            conntrack.forget(flow.protocol, flow.caller, flow.called_as)


class Link(Part):
    name = "link"

    @dataclass
    class Record:
        link: links.Link | None = None  # a job in none mode has only loopback
        is_ready: bool = False
        traffic: Usage = field(default_factory=Usage)  # over all the pairs that the run has had
        earlier: Usage = field(default_factory=Usage)  # over those that were replaced
        refused: int = 0  # connections beyond the limit

    record: Record

    def __init__(self, run: Run, record: Record) -> None:
        super().__init__(run, record)
        self.hosts_file = paths.HOSTS / run.id
        self._network = self.node.shared(NodeNetwork)
        if record.link:
            self._network.last_address[record.link.bridge] = record.link.address
            self._network.bridges.update([record.link.bridge] if record.is_ready and record.link.bridge else [])

    @property
    def ready(self) -> links.Link | None:
        """The link, once it exists and has its address."""
        return self.record.link if self.record.is_ready else None

    async def admit(self, description: str) -> None:
        name, taken, settings = links.PREFIX + self.run.id, partial(_taken, self.run.runs), self.node.settings
        if self.run.spec.mode == "bridge":
            self.record.link = await self.run.part(Bridge).plan(name, taken)
        elif self.run.spec.has_link:
            address = addresses.next_free(settings.subnet, taken(), self._network.last_address.get(None))
            address6 = addresses.ipv6_twin(address, self._network.subnet6) if self._network.gives_ipv6 else None
            mtu, mac = settings.mtu or self._network.uplink.mtu, addresses.mac(self.run.id, "")
            self.record.link = links.Link(name, address, address6, mtu, mac)
        if link := self.record.link:
            self._network.last_address[link.bridge] = link.address

    async def start(self, pid: int | None) -> None:
        if self.run.spec.has_namespace and not self.run.spec.is_container and not self.record.is_ready:
            await self.connect(self.run.part(Namespace).path)
        await self.resume()

    async def resume(self) -> None:
        if self.ready:
            self.run.part(Bridge).keep_lease(self.ready)

    async def connect(self, namespace: Path | None) -> None:
        """Make the pair, with the job's end in the namespace or left for Docker. An older pair's totals are kept."""
        record, policy = self.record, self.run.part(TrafficPolicy)
        if record.is_ready:
            self.read()
            record.earlier, record.is_ready = record.traffic, False
            self.run.save()
        view = await self._look_like_node() if namespace else None
        if link := record.link:
            if links.exists(link.name):
                await self.release()
                await policy.release()
            await asyncio.to_thread(links.create, link, str(self.run), namespace)
            await policy.apply(link)
            if link.bridge:
                record.link = await self.run.part(Bridge).join(link)
                if record.link != link:
                    await policy.apply(record.link)
        if namespace:
            await asyncio.to_thread(self._furnish, namespace, view)
            if record.link and self.run.spec.mode == "nat":
                await self._pass_on_to_node(namespace, record.link)
        record.is_ready = True
        self.run.save()

    async def _look_like_node(self) -> node_view.View | None:
        """Give a vanilla job's link the node's MAC address, and in node mode a stand-in for each of its addresses."""
        network, link, spec = self._network, self.record.link, self.run.spec
        if not link or link.bridge:
            return None
        if spec.mode != "node":
            self.record.link = replace(link, mac=network.uplink.mac or link.mac, node_addresses=network.own_addresses)
            return None
        lent = {name for names in spec.devices.values() for name in names}
        view = await asyncio.to_thread(node_view.survey, network.uplink.name, lent)
        wearers = view.wearers(ipv6=self.node.settings.ipv6 is not False)
        taken = _taken(self.run.runs) - {each.private for each in link.stand_ins} | {link.address}
        stand_ins = addresses.stand_ins(wearers, link.address, taken, self.node.settings.subnet, network.subnet6)
        address6 = next((each.private for each in stand_ins if ":" in each.private), None)
        name = view.interfaces[0].name
        self.record.link = replace(link, address6=address6, mac=view.macs()[name], job_name=name, stand_ins=stand_ins)
        self.run.save()
        if address6 and not paths.IPV6_WORN.exists():
            paths.IPV6_WORN.touch()
            await network.ensure_firewall()
        return view

    def _furnish(self, namespace: Path, view: node_view.View | None) -> None:
        """Set up the job's end and its loopback, and write the /etc/hosts that it is to see, if that must differ."""
        link = self.record.link
        if link and view:
            node_view.furnish(namespace, link, view)
            own = (
                [] if self._network.named else [*self._network.own_addresses]
            )  # the job's loopback would lead to nobody else
        else:
            links.configure_inside(link, namespace)
            own = list(dict.fromkeys([link.address, *link.meant_for_node])) if link else ["127.0.0.1"]
        if own and Path("/etc/hosts").exists():
            hosts = hostnames.private_hosts(own, self.node.config.site.get("FULL_HOSTNAME", ""))
            replace_file(self.hosts_file, hosts, 0o644)

    async def _pass_on_to_node(self, namespace: Path, link: links.Link) -> None:
        try:
            await asyncio.to_thread(own_name.pass_on, namespace, link)
        except Error as error:
            self.node.warnings.set("own name", f"jobs reach this node by its address, but not by its name: {error}")
        else:
            self.node.warnings.set("own name", None)

    async def restore_policy(self) -> None:
        """Put the policy's table back after the node's rules were flushed."""
        link = self.ready
        if link and links.exists(link.name) and not filter_counters.read(link.name, self.run.spec.policy):
            self.run.add_gap("the node's firewall was flushed: for a moment the job's policy and classes did not apply")
            await self.run.part(TrafficPolicy).apply(link)

    def read(self) -> None:
        if self.ready and (traffic := links.traffic(self.ready.name)):
            # Read in this order, a packet that comes between the two is missed for now, and never charged wrongly.
            self.run.part(TrafficPolicy).read_table()
            self.record.traffic |= self.record.earlier + traffic
            self.record.refused = max(self.record.refused, connection_limits.refused(self.ready.name))
        elif self.ready:
            self.run.add_gap("the job's interface was deleted: network totals end at the last sample")

    def usage(self) -> Usage:
        if self.run.spec.mode == "none":
            return NO_TRAFFIC
        return self.record.traffic + self.run.part(TrafficPolicy).uncharged()

    def details(self) -> Details:
        refused: Details = {attributes.REFUSED_CONNECTIONS: self.record.refused} if self.record.refused else {}
        return self.run.part(TrafficPolicy).describe(self.usage()) | refused if self.ready else {}

    def address(self) -> str | None:
        link = self.ready
        return (link.stand_ins[0].address if link.stand_ins else link.address) if link else None

    async def stop(self) -> None:
        """Let the job's last data leave, end its lease, and cut the link."""
        if link := self.ready:
            try:
                self.read()
                if not self.run.spec.is_container and not self.run.part(TrafficPolicy).record.over_quota:
                    await self._drain(self.run.part(Namespace))
                await self.run.part(Bridge).end_lease(link)
            finally:
                await asyncio.to_thread(links.cut, link.name)

    async def _drain(self, namespace: Namespace) -> None:
        """Wait for the data that the job left in its sockets. On the node's own network that would be delivered."""
        began = progressed = time.monotonic()
        least = None
        while unsent := await asyncio.to_thread(namespaces.unsent_bytes, namespace.path, namespace.own_listeners):
            now = time.monotonic()
            if least is None or unsent < least:
                least, progressed = unsent, now
            if now - progressed > _STALLED_SECONDS or now - began > _DRAIN_SECONDS:
                log.warning("%s: %d bytes that it had sent were not delivered", self.run, unsent)
                return
            await asyncio.sleep(0.05)

    async def release(self) -> None:
        self.hosts_file.unlink(missing_ok=True)
        if link := self.record.link:
            await asyncio.to_thread(links.delete, link.name, link.ifb)
            await asyncio.to_thread(bridges.detach, link)
            self._network.has_stale_connections = True

    @classmethod
    def problems(cls, runs: Runs) -> Iterator[str]:
        subnet = runs.node.settings.subnet
        if len(runs.by_id) * node_view.MAX_ADDRESSES >= addresses.capacity(subnet):
            try:
                addresses.next_free(subnet, _taken(runs), None)
            except Error as error:
                yield str(error)

    @classmethod
    def leftovers(cls, runs: Runs) -> Iterator[Callable[[], None]]:
        for _, name in socket.if_nameindex():
            if (run_id := links.run_id_of(name)) and run_id not in runs.by_id:
                yield partial(links.delete, name)
        if (network := runs.node.shared(NodeNetwork)).has_stale_connections:
            network.has_stale_connections = False
            yield partial(_forget_connections, runs)
        yield from (path.unlink for path in paths.HOSTS.glob("[!.]*") if path.name not in runs.by_id)
