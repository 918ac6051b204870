"""The ports that cross a run's namespace: the node's loopback services inside, and the job's services outside."""

import asyncio
import socket
from dataclasses import dataclass, field
from pathlib import Path

from ...logs import log
from ...network import hostnames, relay
from .. import NodeNetwork, Part, Run
from .link import Link
from .namespace import Namespace

_DNS_PORT = 53


class Ports(Part):
    name = "ports"

    @dataclass
    class Record:
        host_ports: dict[str, int] = field(default_factory=dict)  # the node's port for each service

    record: Record

    def __init__(self, run: Run, record: Record) -> None:
        super().__init__(run, record)
        self._relays, self._network = relay.Relays(), self.node.shared(NodeNetwork)
        self._served: object = (None, None)  # the namespace and the link that the relays are for
        if not run.is_over:
            self._publish()  # before the restarted daemon first writes the firewall

    @property
    def published(self) -> dict[str, int]:
        """By service, the port at which others reach it."""
        return self.run.spec.services if self.run.spec.mode in ("bridge", "host") else self.record.host_ports

    async def start(self, pid: int | None) -> None:
        namespace, link = self.run.part(Namespace), self.run.part(Link).ready
        if self._served == (namespace.identity, link):
            return
        await self._relays.close()
        if namespace.identity:
            await self._open_loopback(namespace.path, with_resolver=bool(link) and not self.run.spec.is_container)
            namespace.own_listeners = self._relays.loopback_listeners
        if link and not link.bridge and self.run.spec.services:
            # The firewall forwards these. The listeners reserve the ports, and serve callers on the node itself.
            for service, port in self.run.spec.services.items():
                listener = relay.listen(("0.0.0.0", self.record.host_ports.get(service, 0)), socket.SOCK_STREAM, None)
                self.record.host_ports[service] = listener.getsockname()[1]
                self._relays.serve(listener, (link.address, port))
            self.run.save()
            self._publish()
            await self._network.ensure_firewall()
        self._served = namespace.identity, link

    async def resume(self) -> None:
        if self.run.part(Link).record.is_ready:
            await self.start(None)

    def _publish(self) -> None:
        if self.record.host_ports and (link := self.run.part(Link).record.link):
            ports = self.record.host_ports.items()
            self._network.published[self.run.id] = [(p, link.address, self.run.spec.services[s]) for s, p in ports]

    async def _open_loopback(self, namespace: Path, *, with_resolver: bool) -> None:
        """Relay the node's loopback services that the job may use. Docker has a relay of its own for DNS."""
        targets = [(host, port) for port in self.run.spec.loopback_ports for host in ("127.0.0.1", "::1")]
        targets += [(server, _DNS_PORT) for server in hostnames.loopback_resolvers() if with_resolver]
        wanted = {(target, kind) for target in targets for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)}
        for target, kind in wanted | {(target, socket.SOCK_STREAM) for target in self.run.spec.scheduler_ports}:
            try:
                # A client that tries ::1 first must be refused there, not accepted and dropped, if only IPv4 serves.
                if target[0] != "::1" or target[1] == _DNS_PORT or await asyncio.to_thread(_is_served, target[1], kind):
                    self._relays.serve(relay.listen(target, kind, namespace), target)
            except OSError as error:
                log.warning("%s: cannot offer %s port %d: %s", self.run, *target, error)

    def read(self) -> None:
        for port in sorted(self._relays.used_ports.intersection(self.run.spec.loopback_ports)):
            self.run.add_gap(f"traffic through the node's loopback port {port} is not counted")

    async def release(self) -> None:
        if self._network.published.pop(self.run.id, None):
            await self._network.ensure_firewall()
        await self._relays.close()


def _is_served(port: int, kind: socket.SocketKind) -> bool:
    """Whether anything on the node listens on a port over IPv6."""
    table = Path("/proc/net", "tcp6" if kind == socket.SOCK_STREAM else "udp6")
    rows = map(str.split, table.read_text().splitlines()[1:]) if table.exists() else ()
    return any(row[1].endswith(f":{port:04X}") and row[2].endswith(":0000") for row in rows)
