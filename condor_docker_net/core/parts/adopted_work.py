"""Work outside a job's process tree that is charged to the job: tracked processes, and the containers that it starts.

Each adoption has a cgroup of its own below the run's, so the run's totals of block I/O and memory include it.
"""

import asyncio
import contextlib
import signal
import time
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from ... import attributes
from ...cgroups import placement, slices
from ...cgroups.layout import ADOPTED
from ...cgroups.parent import Parent
from ...docker import engine
from ...errors import Error
from ...kernel.processes import Process
from ...network import socket_counters
from ...values import Usage
from .. import Details, Part
from . import sockets
from .cgroup import Cgroup

MAX_ADOPTIONS = 256  # at a time, for each run


@dataclass
class Adoption:
    """One tracked process with its descendants, or one container."""

    cgroup: str
    by: int  # the uid that asked
    made: float
    pid: int | None = None  # None for a container that the job creates
    container: str | None = None  # the id of one that was running already
    slice: str | None = None
    has_started: bool = False
    origins: dict[str, dict[str, str]] = field(default_factory=dict)  # by pid: the cgroups that it came from
    anchor: tuple[int, ...] = ()  # the pid and birth of a process that keeps a container's own cgroup alive
    inside: bool = False  # the run's own counters see its traffic
    socket_map: int | None = None
    traffic: Usage = field(default_factory=Usage)

    @property
    def docker_parent(self) -> str:
        return self.slice or self.cgroup


class AdoptedWork(Part):
    name = "adopted"

    @dataclass
    class Record:
        current: list[Adoption] = field(default_factory=list)
        count: int = 0
        forwarded: Usage = field(default_factory=Usage)  # by the job's namespace, for its containers
        past_inside: Usage = field(default_factory=Usage)  # the traffic of the adoptions that are over
        past_outside: Usage = field(default_factory=Usage)
        usage: Usage = field(default_factory=Usage)
        cpu_seconds: float | None = None

    record: Record

    def cgroup_of(self, adoption: Adoption) -> Parent:
        return Parent(self.node.layout, PurePosixPath(adoption.cgroup))

    def containing(self, pid: int) -> Adoption | None:
        return next((each for each in self.record.current if self.cgroup_of(each).contains(pid)), None)

    def place_of(self, adoption: Adoption) -> placement.Place:
        """Return where its processes go. v1 forgets a removed cgroup's block I/O, so there all adoptions share one."""
        place = dict.fromkeys(placement.counting_keys(self.node.layout), adoption.cgroup)
        return place | ({"blkio": str(self.run.part(Cgroup).adopted.path)} if "blkio" in place else {})

    async def begin(self, by: int, *, as_slice: bool = False) -> Adoption:
        """Make the cgroup for a new adoption, under the job's memory limit."""
        run, record, cgroup = self.run, self.record, self.run.part(Cgroup)
        if not run.state.was_let_in:
            raise Error(f"{run} has not started yet")
        if len(record.current) >= MAX_ADOPTIONS:
            raise Error(f"{run} has {MAX_ADOPTIONS} adopted processes and containers, which is the limit")
        record.count += 1
        adoption = Adoption(str(cgroup.adopted.path / str(record.count)), by, time.time())
        if as_slice:
            adoption.slice = slices.name(None, f"{run.id}-{record.count}")
            adoption.cgroup = str(slices.path(adoption.slice))
        adoption.inside = bool(run.part(sockets.Sockets).record.socket_map) and not as_slice
        record.current.append(adoption)
        run.save()
        limit = await asyncio.to_thread(cgroup.parent.share_memory_limit, ADOPTED, run.spec.memory_limit)
        if adoption.slice:
            await cgroup.make_annex(limit)
            await asyncio.to_thread(slices.start, adoption.slice, cgroup.weight)
        if not (as_slice and self.node.layout.is_v2):
            await asyncio.to_thread(self.cgroup_of(adoption).make, *placement.counting_keys(self.node.layout))
            cgroup.parent.set_cpu_weight(cgroup.weight)
        return adoption

    async def count_at_sockets(self, adoption: Adoption) -> None:
        try:
            adoption.socket_map = await asyncio.to_thread(sockets.count_in, self.cgroup_of(adoption))
        except Error as error:
            self.run.add_gap(f"adopted work outside the job's namespace has no network totals: {error}")

    def note_own_network(self, adoption: Adoption) -> None:
        """Note that an adoption stays outside the job's namespace, where the job's policy does not reach."""
        if self.run.spec.has_namespace:
            adoption.inside = False
            if unapplied := self.run.spec.network_rules:
                self.run.add_gap(f"not applied to adopted work outside the job's namespace: {', '.join(unapplied)}")

    def note_entry(self, adoption: Adoption) -> None:
        adoption.inside = True
        self.run.save()

    def note_forwarded(self, traffic: Usage) -> None:
        self.record.forwarded |= traffic

    async def retire(self, adoption: Adoption) -> None:
        """Remove an adoption's cgroup. What it used stays charged to the run."""
        self.read()
        _drop_anchor(adoption)
        if adoption.slice:
            await asyncio.to_thread(slices.stop, adoption.slice)
        else:
            with contextlib.suppress(Error):  # then it goes with the run's own
                await asyncio.to_thread(self.cgroup_of(adoption).remove)
        self.record.current.remove(adoption)
        if adoption.inside:
            self.record.past_inside += adoption.traffic
        else:
            self.record.past_outside += adoption.traffic
        self.run.save()

    async def resume(self) -> None:
        for adoption in self.record.current:
            self.run.part(Cgroup).mind_gate(self.cgroup_of(adoption), self.run.part(Cgroup).adopted)

    def read(self) -> None:
        record, cgroup = self.record, self.run.part(Cgroup)
        if not record.count:
            return
        for adoption in record.current:
            if adoption.socket_map:
                adoption.traffic |= socket_counters.traffic(adoption.socket_map) or Usage()
        cgroups = [cgroup.adopted, *cgroup.annexes]
        record.usage |= cgroup.measure(cgroups, {})
        if times := [seconds for each in cgroups if (seconds := each.cpu_seconds()) is not None]:
            record.cpu_seconds = max(round(sum(times), 3), record.cpu_seconds or 0)

    def usage(self) -> Usage:
        """Return the traffic that no other counter of the run sees."""
        return sum((each.traffic for each in self.record.current if not each.inside), self.record.past_outside)

    def details(self) -> Details:
        record = self.record
        if not record.count:
            return {}
        inside = sum((each.traffic for each in record.current if each.inside), record.past_inside + record.forwarded)
        return attributes.of_adopted(record.usage | inside + self.usage(), record.cpu_seconds)

    async def stop(self) -> None:
        """Stop the tracked containers through Docker, which might otherwise restart them. The cgroup kills the rest."""
        for adoption in self.record.current:
            if adoption.container:
                await asyncio.to_thread(engine.kill, adoption.container)
        await self.release()

    async def release(self) -> None:
        for adoption in self.record.current:
            _drop_anchor(adoption)


def _drop_anchor(adoption: Adoption) -> None:
    if adoption.anchor:
        Process(*adoption.anchor).send(signal.SIGKILL)
