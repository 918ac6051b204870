"""Logs the connections of jobs behind NAT as the kernel announces them, for `whois`."""

import asyncio
import errno
import socket
import time
from collections import Counter
from ipaddress import ip_address

from ... import paths
from ...accounting.connections import Connection, Ends, Gap, Log
from ...errors import Error
from ...network import conntrack, netlink
from .. import Node, Part, RunSpec
from .link import Link

_LINGER_SECONDS = 10
_BATCH = 500  # events between two turns of the event loop
_BATCH_PAUSE_SECONDS = 0.03  # so that a flood takes a part of one core, and no more
_GATHER_SECONDS = 1  # waking costs more than an event does
_FEW_ADDRESSES = 64
_STEADY_WRITE_SECONDS = 5
_IDLE_WRITE_SECONDS = 60
_RESYNC_SECONDS = 30
_MAX_WAITING = 100_000
_SHARE = 10  # one run may fill a tenth of the log, so that it cannot push out the others' history, or its own


class ConnectionLog(Part):
    """Tells the tracer which addresses are the run's."""

    name = "whois"

    async def admit(self, description: str) -> None:
        await self.resume()

    async def resume(self) -> None:
        link = self.run.part(Link).record.link
        texts = (link.address, link.address6) if link and not link.bridge else ()
        if addresses := [ip_address(text).packed for text in texts if text]:
            self.node.shared(Tracer).claim(addresses, self.run.spec)

    async def release(self) -> None:
        # Not at once, since the run's last events may still be queued.
        asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.node.shared(Tracer).forget, self.run.id)


class Tracer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._holders: dict[bytes, RunSpec] = {}
        self._counts: Counter[str] = Counter()  # of connections, by run id
        self._notices: socket.socket | None = None
        self._events: list[Connection] = []
        self._gaps: dict[str, Gap] = {}
        self._written = self._heard = 0.0
        self._lost_since: float | None = None

    @property
    def _log(self) -> Log:
        return Log(paths.connections(self._node.settings.ledger))

    def claim(self, addresses: list[bytes], holder: RunSpec) -> None:
        if self._notices and not self._holders.keys().isdisjoint(addresses):
            self._receive(self._notices)  # the last moment to read the events of the addresses' old holder
        self._holders |= dict.fromkeys(addresses, holder)

    def forget(self, run_id: str) -> None:
        self._holders = {address: holder for address, holder in self._holders.items() if holder.id != run_id}
        del self._counts[run_id]

    async def trace(self) -> None:
        """Log connections for as long as the knob asks for it. A failure here keeps no job from running."""
        if not self._node.settings.whois_connections:
            self._node.warnings.set("whois", None)
        elif self._node.config.site:
            try:
                with conntrack.notices() as self._notices:
                    await self._listen(self._notices)
            except (Error, OSError) as error:
                self._node.warnings.set("whois", f"cannot log connections for whois: {error}")
            finally:
                self._notices = None

    async def _listen(self, notices: socket.socket) -> None:
        away_since = await asyncio.to_thread(self._log.last_written)
        if self._holders:
            since = max(away_since, min(holder.started for holder in self._holders.values()))
            self._add_gap(since, "the daemon was not listening; it found only what the kernel still remembered")
            await self._resync(since)
        self._heard = time.time()
        while self._node.settings.whois_connections:
            emptied = self._receive(notices)
            if self._lost_since and (emptied or time.time() - self._lost_since > _RESYNC_SECONDS):
                since, self._lost_since = self._lost_since, None
                self._add_gap(since, "connections came faster than they could be logged")
                await self._resync(since)
            await self._write()
            await asyncio.sleep(_GATHER_SECONDS if emptied else _BATCH_PAUSE_SECONDS)

    def _receive(self, notices: socket.socket) -> bool:
        """Read a batch of the kernel's notices. Returns True if no more are waiting."""
        now = time.time()
        for _ in range(_BATCH):
            try:
                for flow in conntrack.flows(netlink.messages(notices.recv(1 << 14))):
                    self._note(flow, now)
            except BlockingIOError:
                self._heard = now
                return True
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                self._lost_since = self._lost_since or self._heard
        return False

    async def _resync(self, since: float) -> None:
        """Log the connections that the kernel knows now. It does not say when they began, so `since` stands in."""
        ours = set(self._holders)
        flows = (flow for flow in conntrack.current() if flow.caller.address in ours or flow.callee.address in ours)
        for flow in await asyncio.to_thread(lambda: list(flows)):
            self._note(flow, since)

    def _note(self, flow: conntrack.Flow, when: float) -> None:
        ends: Ends
        if holder := self._holders.get(flow.caller.address):
            ends = flow.protocol, False, *flow.caller, *flow.caller_as, *flow.called_as
        elif holder := self._holders.get(flow.callee.address):
            ends = flow.protocol, True, *flow.callee, *flow.called_as, *flow.caller
        else:
            return
        job = holder.job
        self._counts[holder.id] += not flow.is_over
        if not flow.is_over and self._counts[holder.id] > max(self._node.settings.whois_connections // _SHARE, 1):
            self._add_gap(when, f"job {job} of {job.owner} made more connections than are logged for a run")
        elif len(self._events) >= _MAX_WAITING:
            self._add_gap(when, "the log could not be written")
        else:
            second = int(max(when, holder.started))
            self._events.append(Connection(holder.id, job, ends, second, second if flow.is_over else None))

    def _add_gap(self, since: float, reason: str) -> None:
        known = self._gaps.get(reason)
        self._gaps[reason] = Gap(known.since if known else int(since), int(time.time()) + 1, reason)

    async def _write(self) -> None:
        now, settings = time.time(), self._node.settings
        is_due = self._events or self._gaps or "whois" in self._node.warnings
        # On a full node there is always something to write, and a transaction costs far more than an event.
        is_steady = len(self._holders) > _FEW_ADDRESSES and len(self._events) < _BATCH
        pause = _STEADY_WRITE_SECONDS if is_steady else _GATHER_SECONDS
        if abs(now - self._written) < (pause if is_due else _IDLE_WRITE_SECONDS):
            return
        self._written = now
        keep_since = now - settings.retention if settings.retention else 0
        events, gaps, self._events, self._gaps = self._events, self._gaps, [], {}
        try:
            arguments = events, gaps.values(), int(now), settings.whois_connections, keep_since
            await asyncio.to_thread(self._log.write, *arguments)
        except Error as error:
            self._events[:0], self._gaps = events, self._gaps | gaps
            self._node.warnings.set("whois", f"{error}; connections wait in memory until that is mended")
            return
        off = "whois learns of no connections; set the sysctl net.netfilter.nf_conntrack_events to 1"
        self._node.warnings.set("whois", off if conntrack.events_are_off() else None)
