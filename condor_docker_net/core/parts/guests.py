"""The containers that a vanilla job starts. Each is an adoption, and is routed through the job's namespace."""

import asyncio
import time
from dataclasses import dataclass, field

from ...cgroups import gate
from ...docker import engine
from ...network import guests, links
from .. import Part
from .adopted_work import MAX_ADOPTIONS, AdoptedWork
from .cgroup import Cgroup
from .link import Link
from .namespace import Namespace

_TIDY_EVERY = 16
_CREATING_SECONDS = 600


class Guests(Part):
    name = "guests"

    @dataclass
    class Record:
        uses_docker: bool = False  # the job has created a container or a network
        is_routing: bool = False  # its namespace has the table that counts for them
        by_endpoint: dict[str, guests.Guest] = field(default_factory=dict)

    record: Record

    def note_use(self) -> None:
        self.record.uses_docker = True
        self.run.save()

    async def add(self, by: int, *, as_slice: bool, outside: bool) -> str:
        """Make the cgroup for a new container, and return it as Docker names it. Call this outside the run's task."""
        adopted = self.run.part(AdoptedWork)

        async def begin() -> str:
            self.note_use()
            for over in (each for each in removed if each in adopted.record.current):
                await adopted.retire(over)
            adoption = await adopted.begin(by, as_slice=as_slice)
            if outside:
                await adopted.count_at_sockets(adoption)
                adopted.note_own_network(adoption)
            if as_slice:
                gap = "MemoryPeakBytes is sampled across the job and its containers, and may miss a joint spike"
                self.run.add_gap(gap)
            self.run.save()
            return adoption.docker_parent

        removed, current = [], adopted.record.current
        if adopted.record.count % _TIDY_EVERY == 0 or len(current) >= MAX_ADOPTIONS:
            oldest = time.time() - _CREATING_SECONDS
            if settled := [each for each in current if not each.pid and (each.has_started or each.made < oldest)]:
                in_use = (await asyncio.to_thread(engine.containers_of, self.run.id)).values()
                removed = [each for each in settled if each.docker_parent not in in_use]
        return await self.run.mailbox.call(begin)

    def before_start(self, docker_parent: str | None) -> None:
        adopted, cgroup = self.run.part(AdoptedWork), self.run.part(Cgroup)
        for adoption in (each for each in adopted.record.current if each.docker_parent == docker_parent):
            adoption.has_started = True
            cgroup.close_gate(adopted.cgroup_of(adoption), cgroup.adopted)

    async def link(self, endpoint: str, ports: str) -> links.Link:
        """Make a pair from the job's namespace to a container, and publish the container's ports there."""
        known, namespace, uplink = self.record.by_endpoint, self.run.part(Namespace).path, self.run.part(Link).ready
        others = [guest for name, guest in known.items() if name != endpoint]
        guest = known[endpoint] = guests.plan(endpoint, ports, others, uplink.mtu if uplink else 1500)
        self.record.is_routing = True
        self.run.save()
        await asyncio.to_thread(guests.route, namespace, [*others, guest])
        await asyncio.to_thread(guests.connect, namespace, guest)
        return guest.link

    async def unlink(self, endpoint: str) -> None:
        if guest := (known := self.record.by_endpoint).pop(endpoint, None):
            await asyncio.to_thread(guests.disconnect, guest)
            if guest.ports:
                await asyncio.to_thread(guests.route, self.run.part(Namespace).path, [*known.values()])

    def read(self) -> None:
        if self.record.is_routing:
            self.run.part(AdoptedWork).note_forwarded(guests.traffic(self.run.part(Namespace).path))

    async def release(self) -> None:
        """Remove the containers and networks that the job made, and their links."""
        adopted = self.run.part(AdoptedWork)
        if self.record.uses_docker:
            for adoption in adopted.record.current:
                gate.release(adopted.cgroup_of(adoption))  # a frozen container cannot be removed
            # `docker commit` passes our label on to an image, and so to containers that are not the job's.
            ours = {adoption.docker_parent for adoption in adopted.record.current}
            found = await asyncio.to_thread(engine.containers_of, self.run.id)
            await asyncio.to_thread(engine.remove, [each for each in found if found[each] in ours], self.run.id)
        await asyncio.gather(*(asyncio.to_thread(guests.disconnect, each) for each in self.record.by_endpoint.values()))

    stop = release
