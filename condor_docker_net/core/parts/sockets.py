"""Counts the traffic of a run that has no link of ours, at the sockets of its cgroup."""

import asyncio
from dataclasses import dataclass, field

from ...cgroups.layout import UNIFIED
from ...cgroups.parent import Parent
from ...errors import Error
from ...network import socket_counters
from ...values import Usage
from .. import NodeNetwork, Part
from .cgroup import Cgroup


def count_in(cgroup: Parent) -> int:
    """Attach the counters to a cgroup, and return the id of their map."""
    if UNIFIED not in cgroup.layout.mounts:
        raise Error("traffic without a namespace is counted only where cgroup v2 is mounted")
    cgroup.directory(UNIFIED).mkdir(parents=True, exist_ok=True)
    return socket_counters.attach(cgroup.directory(UNIFIED))


class Sockets(Part):
    name = "sockets"

    @dataclass
    class Record:
        socket_map: int | None = None
        address: str | None = None  # the node's, in host mode
        traffic: Usage = field(default_factory=Usage)

    record: Record

    async def start(self, pid: int | None) -> None:
        run, mode = self.run, self.run.spec.mode
        if run.spec.has_namespace or self.record.socket_map:
            return
        if mode == "host":
            self.record.address = self.node.shared(NodeNetwork).uplink.address
        if unapplied := run.spec.network_rules:
            run.add_gap(f"not applied in {mode} mode: {', '.join(unapplied)}")
        try:
            self.record.socket_map = await asyncio.to_thread(count_in, run.part(Cgroup).parent)
        except Error as error:
            run.add_gap(str(error))
        run.save()

    def read(self) -> None:
        if self.record.socket_map:
            self.record.traffic |= socket_counters.traffic(self.record.socket_map) or Usage()

    def usage(self) -> Usage:
        return self.record.traffic

    def address(self) -> str | None:
        return self.record.address
