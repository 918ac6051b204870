"""The run's network namespace, pinned so that it outlives the job, and the spare interfaces that are lent into it."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from ... import paths
from ...errors import Error
from ...kernel.system import closing
from ...network import namespaces, spare_interfaces
from ...network.spare_interfaces import Spare
from ...values import Usage
from .. import Part, Run, Runs


class Namespace(Part):
    name = "namespace"

    @dataclass
    class Record:
        interfaces: list[Spare] = field(default_factory=list)
        traffic: dict[str, Usage] = field(default_factory=dict)  # by interface

    record: Record

    def __init__(self, run: Run, record: Record) -> None:
        super().__init__(run, record)
        self.path = paths.NAMESPACES / run.id
        self.identity = namespaces.identity(self.path) if namespaces.is_pinned(self.path) else None
        self.own_listeners = 0  # the daemon's TCP sockets inside, which are not the job's

    async def start(self, pid: int | None) -> None:
        spec = self.run.spec
        if spec.has_namespace and not spec.is_container and not self.identity:
            if not spec.privileged:
                raise Error("the job's wrapper has offered no namespace")
            with closing(await asyncio.to_thread(namespaces.new)) as descriptor:
                await self.pin(descriptor)

    async def pin(self, descriptor: int) -> None:
        """Make a namespace the run's. A container brings another after each checkpoint."""
        await self.take_interfaces_back()
        await asyncio.to_thread(namespaces.pin, descriptor, self.path)
        self.identity = namespaces.identity(self.path)

    async def accept(self, pid: int) -> None:
        """Pin the namespace that a process has made for the run, unless another was quicker."""
        if not self.identity:
            with namespaces.opened(namespaces.of_process(pid)) as offered:
                identity = namespaces.identity(f"/proc/self/fd/{offered}")
                if namespaces.is_ours(pid) or any(each.identity == identity for each in self.run.runs.parts(Namespace)):
                    raise Error("the offered namespace is not a new one")
                await self.pin(offered)

    async def add_interface(self, name: str) -> None:
        self.record.interfaces.append(await asyncio.to_thread(spare_interfaces.describe, name))

    async def lend_interfaces(self) -> None:
        for spare in self.record.interfaces if self.identity else ():
            await asyncio.to_thread(spare_interfaces.lend, spare, self.path)
        if self.record.interfaces and (rules := self.run.spec.network_rules):
            self.run.add_gap(f"not applied to the job's own interfaces: {', '.join(rules)}")

    async def take_interfaces_back(self) -> None:
        self.read()
        for spare in self.record.interfaces if self.identity else ():
            await asyncio.to_thread(spare_interfaces.take_back, spare, self.path)

    def read(self) -> None:
        for spare in self.record.interfaces:
            with contextlib.suppress(OSError):  # there is no namespace yet
                seen = self.record.traffic.get(spare.name, Usage())
                self.record.traffic[spare.name] = seen | (spare_interfaces.used(spare, self.path) or Usage())

    def usage(self) -> Usage:
        return sum(self.record.traffic.values(), Usage())

    async def release(self) -> None:
        await self.take_interfaces_back()
        self.identity = None  # the kernel gives its number to the next namespace
        await asyncio.to_thread(namespaces.unpin, self.path)

    @classmethod
    def leftovers(cls, runs: Runs) -> Iterator[Callable[[], None]]:
        return (partial(namespaces.unpin, path) for path in paths.NAMESPACES.iterdir() if path.name not in runs.by_id)
