"""The ports on which a job in `node` mode listens, and their steering from the node's addresses."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from ipaddress import ip_address

from ...cgroups.layout import UNIFIED
from ...errors import Error
from ...network import free_ports, listeners, nftables, steering
from ...network.listeners import Port
from .. import Node, NodeNetwork, Part, Run
from .cgroup import Cgroup
from .link import Link
from .namespace import Namespace

MAX_PORTS = 4096  # of one job
_LOOK_SECONDS = 1
_IDLE_SHARE, _BUSY_SHARE = 50, 4  # looking may take one part in so many of the time: unasked, and when packets wait
_NODE = ""  # as a port's holder


class Listeners(Part):
    name = "listeners"

    @dataclass
    class Record:
        block: int | None = None  # the first of the job's free ports
        has_begun: bool = False
        ports: list[Port] = field(default_factory=list)  # those that are steered to the job

    record: Record

    def __init__(self, run: Run, record: Record) -> None:
        super().__init__(run, record)
        self._steering = self.node.shared(Steering)
        if record.has_begun and not run.is_over:
            self._steering.parts[run.id] = self

    async def start(self, pid: int | None) -> None:
        if self.run.spec.mode != "node" or self.record.has_begun:
            return
        self._steering.parts[self.run.id] = self
        self._steering.has_news.set()
        await self._steering.write()
        in_use = {port for _, port in await asyncio.to_thread(listeners.bound, None)}
        parts = self._steering.parts.values()
        in_use.update(port for each in parts for _, port in each.record.ports)
        in_use.update(self.run.spec.loopback_ports, (port for _, port in self.run.spec.scheduler_ports))  # our relays'
        self.record.block = free_ports.choose({each.record.block or 0 for each in parts}, in_use)
        self.record.has_begun = True
        self.run.save()
        if self.record.block and UNIFIED in self.node.layout.mounts:
            places = self.run.part(Namespace).path, self.run.part(Cgroup).parent.directory(UNIFIED)
            try:
                await asyncio.to_thread(free_ports.hand_out, self.record.block, *places)
            except Error as error:  # the job runs as it does once it has used its block
                self.node.warnings.set("free ports", f"{error}; that needs Linux 5.14")

    async def stop(self) -> None:
        if self._steering.parts.pop(self.run.id, None):
            self.record.ports = []
            await self._steering.write()

    release = stop


def holders(wanted: Mapping[str, Collection[Port]], before: Mapping[Port, str]) -> dict[Port, str]:
    """Give each port to one of those that want it: the node if it does, else its holder so far, else the first."""
    result: dict[Port, str] = {}
    for holder, ports in wanted.items():
        for port in ports:
            if port not in result or holder == _NODE or (before.get(port) == holder and result[port] != _NODE):
                result[port] = holder
    return result


class Steering:
    def __init__(self, node: Node) -> None:
        self.parts: dict[str, Listeners] = {}  # by run id, oldest first
        self.has_news = asyncio.Event()  # of a part
        self._node, self._table = node, nftables.KeptTable(steering.TABLE)
        self._routes: dict[str, dict[steering.Key, str]] = {}  # by run id
        self._lock = asyncio.Lock()  # an older map must not be written after a newer one
        self._has_looked = False

    async def keep_current(self) -> None:
        """Look for listeners now and then, and whenever a packet is withheld, for as long as a job may have some."""
        if not self.parts:
            await self.write()
        while not self.parts:
            self.has_news.clear()
            await self.has_news.wait()
        with steering.withheld() as notices:
            took = 0.0
            while self.parts:
                packets = await _receive(notices, max(_LOOK_SECONDS, _IDLE_SHARE * took))
                began = time.monotonic()
                owned = await self._look({packet.port for packet in packets})
                took = time.monotonic() - began
                await self.write()
                for packet in packets:
                    steering.send_on(packet, to_job=owned.get(packet.port, _NODE) != _NODE)
                await asyncio.sleep(_BUSY_SHARE * took)

    async def _look(self, asked: Collection[Port]) -> dict[Port, str]:
        parts = {run_id: part for run_id, part in self.parts.items() if part.run.spec.policy.inbound}

        def look() -> dict[str, dict[Port, set[listeners.Binding]]]:
            found = {_NODE: listeners.bound(None)}
            for run_id, part in parts.items():
                with contextlib.suppress(OSError):  # it has just ended
                    found[run_id] = listeners.bound(part.run.part(Namespace).path)
            return found

        found = await asyncio.to_thread(look)
        before = {port: run_id for run_id, part in parts.items() for port in part.record.ports}
        owned = holders(
            {holder: sorted(ports)[: MAX_PORTS if holder else None] for holder, ports in found.items()}, before
        )
        self._routes, self._has_looked, ephemeral = {}, True, free_ports.ephemeral()
        for run_id in found.keys() & self.parts.keys():
            run, record, ports = parts[run_id].run, parts[run_id].record, found[run_id]
            mine = {port: ports[port] for port in ports if owned.get(port) == run_id}
            self._routes[run_id] = _routes(run, mine)
            if sorted(mine) != record.ports:
                record.ports = sorted(mine)
                run.save()
            for port in sorted(ports.keys() - mine.keys()):
                # A client's UDP socket looks like a server's, and loses nothing while only its peers answer.
                if port[0] == socket.IPPROTO_TCP or port[1] not in ephemeral or port in asked:
                    run.add_gap(_complaint(port, owned.get(port)))
        return owned

    async def write(self) -> None:
        """Bring the node's table up to date, or remove it after the last job."""
        async with self._lock:
            if not self.parts:
                await asyncio.to_thread(steering.remove)
                return
            if not self._has_looked:  # a restarted daemon must not empty the map
                await self._look(())
            routes = {key: to for run_id in self.parts for key, to in self._routes.get(run_id, {}).items()}
            commands = steering.render(routes, map(str, self._node.shared(NodeNetwork).subnets))
            steering.let_loopback_forward()
            await asyncio.to_thread(self._table.ensure, commands)


def _routes(run: Run, ports: Mapping[Port, Collection[listeners.Binding]]) -> dict[steering.Key, str]:
    link = run.part(Link).record.link
    return {
        (each.address, *port): each.private
        for each in (link.stand_ins if link else ())
        for port, bindings in ports.items()
        if any(binding.serves(ip_address(each.address)) for binding in bindings)
    }


def _complaint(port: Port, holder: str | None) -> str:
    if holder is None:
        return f"only {MAX_PORTS} of the job's ports can be reached"
    name = f"{'TCP' if port[0] == socket.IPPROTO_TCP else 'UDP'} port {port[1]}"
    return f"only the job itself can reach its {name}, since {'another job' if holder else 'the node'} has that port"


async def _receive(notices: socket.socket, seconds: float) -> Sequence[steering.Packet]:
    """Return the packets that are withheld, as soon as there are any, or none after so many seconds."""
    packets: list[steering.Packet] = []
    with contextlib.suppress(OSError):  # which a timeout is too, and the end of the queue, and a loss from it
        async with asyncio.timeout(seconds):
            packets += steering.packets(await asyncio.get_running_loop().sock_recv(notices, 1 << 17))
        while len(packets) < MAX_PORTS:
            packets += steering.packets(notices.recv(1 << 17))
    return packets
