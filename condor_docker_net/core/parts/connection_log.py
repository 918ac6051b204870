"""Logs the connections of jobs behind NAT as the kernel announces them, for `whois`."""

import asyncio
import errno
import math
import os
import socket
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_address

from ... import paths
from ...accounting import log_copy
from ...accounting.connections import Connection, Count, Ends, Gap, Log
from ...accounting.ledger import Ledger
from ...errors import Error
from ...network import conntrack, netlink
from .. import Node, Part, RunSpec
from .link import Link

_LINGER_SECONDS = 10  # a released run's last events may still be queued
_COUNT_SECONDS = 15
_COUNT_SHARE = 50  # reading the kernel's whole table may take one part in so many of the time
_COPY_SECONDS = 5
_BATCH = 500  # events between two turns of the event loop
_BATCH_PAUSE_SECONDS = 0.03  # so that a flood takes a part of one core, and no more
_GATHER_SECONDS = 1  # waking costs more than an event does
_FEW_ADDRESSES = 64
_STEADY_WRITE_SECONDS = 5
_IDLE_WRITE_SECONDS = 60
_RESYNC_SECONDS = 30
_MAX_WAITING = 100_000
_MARKED = b"mark"
_SHARE = 10  # one run may fill a tenth of the log, so that it cannot push out the others' history, or its own

_Counts = tuple[int | None, int | None]


def key_of_mark(mark: int) -> bytes:
    """Return what to claim for the connections that the node itself opens for a run, with that mark."""
    return _MARKED + mark.to_bytes(4)


class ConnectionLog(Part):
    """Tells the tracer which addresses are the run's."""

    name = "whois"

    async def admit(self, description: str) -> None:
        await self.resume()

    async def start(self, pid: int | None) -> None:
        await self.resume()  # in node mode the link has more addresses by now

    async def resume(self) -> None:
        if (link := self.run.part(Link).record.link) and not link.bridge:
            self.node.shared(Tracer).claim([ip_address(text).packed for text in link.neighbours], self)

    async def release(self) -> None:
        self.node.shared(Tracer).release(self)


@dataclass
class _Claim:
    """What one part of a run holds. A run's link goes when the job ends, and its staging only after the output."""

    holder: RunSpec
    keys: set[bytes] = field(default_factory=set)
    released: float = math.inf  # on the monotonic clock


class Tracer:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._holders: dict[bytes, RunSpec] = {}  # by address, and by `key_of_mark`
        self._counts: Counter[str] = Counter()  # of connections, by run id
        self._notices: socket.socket | None = None
        self._events: list[Connection | Count] = []
        self._claims: dict[Part, _Claim] = {}
        self._counted: set[Count] = set()  # at the last look at the kernel's table
        self._counted_at = self._count_due = self._copy_due = 0.0
        self._gaps: dict[str, Gap] = {}
        self._written = self._heard = 0.0
        self._lost_since: float | None = None

    @property
    def _log(self) -> Log:
        return Log(paths.connections(self._node.settings.ledger))

    def claim(self, addresses: list[bytes], part: Part) -> None:
        holder = part.run.spec
        if self._notices and any(self._holders.get(address, holder).id != holder.id for address in addresses):
            self._receive(self._notices)  # the last moment to read the events of the addresses' old holder
        self._holders |= dict.fromkeys(addresses, holder)
        self._claims[part] = _Claim(holder, self._claims.get(part, _Claim(holder)).keys | set(addresses))

    def release(self, part: Part) -> None:
        if claim := self._claims.get(part):
            claim.released = min(claim.released, time.monotonic())

    def _forget(self, before: float) -> None:
        """Forget what was released before that time, and has lingered.

        We will not hear when the kernel drops a forgotten run's last connections, so they end with the run.
        """
        before = min(before, time.monotonic() - _LINGER_SECONDS)
        gone = [self._claims.pop(part) for part, claim in [*self._claims.items()] if claim.released < before]
        if not gone:
            return
        keys = {(key, claim.holder.id) for claim in gone for key in claim.keys}
        self._holders = {key: holder for key, holder in self._holders.items() if (key, holder.id) not in keys}
        staying = {claim.holder.id for claim in self._claims.values()}
        over = {
            one.holder.id: one for one in sorted(gone, key=lambda one: one.released) if one.holder.id not in staying
        }
        for run_id in over:
            del self._counts[run_id]
        for count in self._counted if len(self._events) < _MAX_WAITING else ():
            if claim := over.get(count.run_id):
                second = int(time.time() - time.monotonic() + claim.released)
                self._events.append(Connection(count.run_id, claim.holder.job, count.ends, second, second))

    async def trace(self) -> None:
        """Log connections for as long as the knob asks for it. A failure here keeps no job from running."""
        if not self._node.settings.whois_connections:
            self._node.warnings.set("whois", None)
            await asyncio.to_thread(log_copy.remove, paths.WHOIS)
        elif self._node.config.site:
            try:
                with conntrack.notices() as self._notices:
                    await self._listen(self._notices)
            except (Error, OSError) as error:
                self._node.warnings.set("whois", f"cannot log connections for whois: {error}")
            finally:
                self._notices = None
        self._forget(time.monotonic())

    async def _listen(self, notices: socket.socket) -> None:
        conntrack.count_bytes()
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
            if emptied:
                await self._count()
            await self._write()
            await self._copy()
            await asyncio.sleep(_GATHER_SECONDS if emptied else _BATCH_PAUSE_SECONDS)

    def _receive(self, notices: socket.socket) -> bool:
        """Read a batch of the kernel's notices. Returns True if no more are waiting."""
        now, matters = time.time(), _filter(self._holders)
        for _ in range(_BATCH):
            try:
                for flow in conntrack.flows(netlink.messages(notices.recv(1 << 14)), matters):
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
        matters = _filter(dict(self._holders))
        for flow in await asyncio.to_thread(lambda: list(conntrack.current(matters))):
            self._note(flow, since)

    async def _count(self) -> None:
        """Log the bytes of open connections, which the kernel announces only when it forgets them."""
        began, holders = time.monotonic(), dict(self._holders)
        has_endings = any(self._counted_at <= claim.released <= began for claim in self._claims.values())
        if holders and began >= self._count_due and (has_endings or began - self._counted_at >= _COUNT_SECONDS):
            counts = await asyncio.to_thread(_counts, holders)
            if len(self._events) < _MAX_WAITING:
                self._events += counts - self._counted
                self._counted = counts
            self._counted_at, self._count_due = began, began + _COUNT_SHARE * (time.monotonic() - began)
        self._forget(self._counted_at if holders else began)

    def _note(self, flow: conntrack.Flow, when: float) -> None:
        for seen in _as_seen(flow, self._holders):
            self._add(flow, when, *seen)

    def _add(self, flow: conntrack.Flow, when: float, holder: RunSpec, ends: Ends, counts: _Counts) -> None:
        job = holder.job
        self._counts[holder.id] += not flow.is_over
        if not flow.is_over and self._counts[holder.id] > max(self._node.settings.whois_connections // _SHARE, 1):
            self._add_gap(when, f"job {job} of {job.owner} made more connections than are logged for a run")
        elif len(self._events) >= _MAX_WAITING:
            self._add_gap(when, "the log could not be written")
        else:
            second = int(max(when, holder.started))
            self._events.append(Connection(holder.id, job, ends, second, second if flow.is_over else None, counts))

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

    async def _copy(self) -> None:
        """Bring the copy for `whois --pool` up to date. It belongs to the owner of the scheduler's logs."""
        node, began = self._node, time.monotonic()
        if began < self._copy_due or not node.config.effective.get("LOG") or not self._log.path.exists():
            return
        try:
            owner = os.stat(node.config.effective["LOG"]).st_uid
            sources = self._log, Ledger(node.settings.ledger), node.settings.class_networks
            await asyncio.to_thread(log_copy.update, paths.WHOIS, owner, *sources)
            node.warnings.set("whois copy", None)
        except (Error, OSError) as error:
            node.warnings.set("whois copy", None if "ledger" in node.warnings else f"whois --pool lags: {error}")
        self._copy_due = began + max(_COPY_SECONDS, _COUNT_SHARE * (time.monotonic() - began))


def _filter(holders: Mapping[bytes, RunSpec]) -> conntrack.Filter:
    return lambda caller, callee, mark: caller in holders or callee in holders or _MARKED + mark in holders


def _as_seen(flow: conntrack.Flow, holders: Mapping[bytes, RunSpec]) -> list[tuple[RunSpec, Ends, _Counts]]:
    """Return the runs at a flow's ends, each with the ends and the bytes in and out from that run's side."""
    sides = []
    if holder := holders.get(flow.caller.address) or holders.get(_MARKED + flow.mark):
        sides.append((holder, (flow.protocol, False, *flow.caller, *flow.caller_as, *flow.called_as), flow.sent[::-1]))
    if holder := holders.get(flow.callee.address):
        sides.append((holder, (flow.protocol, True, *flow.callee, *flow.called_as, *flow.caller_as), flow.sent))
    return sides


def _counts(holders: Mapping[bytes, RunSpec]) -> set[Count]:
    seen = (side for flow in conntrack.current(_filter(holders)) for side in _as_seen(flow, holders))
    return {Count(holder.id, ends, (into, out or 0)) for holder, ends, (into, out) in seen if into is not None}
