"""The run's veth pair and its address. We count at the node's end, which is still there when the job has gone."""

import asyncio
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from ... import attributes, paths
from ...errors import Error
from ...logs import log
from ...network import (
    addresses,
    connection_limits,
    filter_counters,
    links,
    namespaces,
    ovs,
)
from ...values import NO_TRAFFIC, Usage
from .. import Details, NodeNetwork, Part, Run, Runs
from . import interior
from .bridge import Bridge
from .namespace import Namespace
from .traffic_policy import TrafficPolicy

_DRAIN_SECONDS = 60
_STALLED_SECONDS = 5


def _taken(runs: Runs) -> set[str]:
    """Return the addresses that runs hold, and the IPv4 twins of those."""
    held = {address for each in runs.parts(Link) if each.record.link for address in each.record.link.neighbours}
    return held.union(map(addresses.ipv4_twin, held))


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
            if record.is_ready or run.spec.policy.seat:
                run.part(TrafficPolicy).attach(record.link)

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
        view = await interior.survey(self.run) if namespace else None
        if namespace and record.link and not record.link.bridge:
            record.link = interior.adapted(self.run, record.link, view, partial(_taken, self.run.runs))
            self.run.save()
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
            await interior.furnish(self.run, record.link, namespace, view, self.hosts_file)
        record.is_ready = True
        self.run.save()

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
            if link.on_ovs:
                await asyncio.to_thread(ovs.delete_port, link.name)
            self._network.has_stale_connections = True

    @classmethod
    def problems(cls, runs: Runs) -> Iterator[str]:
        subnet = runs.node.settings.subnet
        held = sum(1 + len(link.stand_ins) for each in runs.parts(Link) if (link := each.record.link))  # at most
        if held >= addresses.capacity(subnet):
            try:
                addresses.next_free(subnet, _taken(runs), None)
            except Error as error:
                yield str(error)

    @classmethod
    def leftovers(cls, runs: Runs) -> Iterator[Callable[[], None]]:
        for _, name in socket.if_nameindex():
            if (run_id := links.run_id_of(name)) and run_id not in runs.by_id:
                yield partial(links.delete, name)
        network = runs.node.shared(NodeNetwork)
        if network.has_stale_connections and runs.node.problems.keys().isdisjoint(("subnet", "configuration")):
            # An ended run keeps its address, and so its connections, until it is in the ledger. Look again after that.
            network.has_stale_connections = any(run.supervisor_gone.is_set() for run in runs.by_id.values())
            yield partial(connection_limits.forget_orphans, network.subnets, partial(_taken, runs))
        yield from (path.unlink for path in paths.HOSTS.glob("[!.]*") if path.name not in runs.by_id)
