"""Makes a run's link a port of the site's bridge, and keeps the DHCP lease of its address."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...errors import CannotServe, Error
from ...logs import log
from ...network import addresses, branches, bridges, leases, links
from .. import AddressLost, Node, NodeNetwork, Part, Runs
from .namespace import Namespace

_PAUSE_SECONDS = 15
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1, 60
_BRANCH_SECONDS = 3600  # for which an idle branch stays, since the first job on a new one waits


class _LastUse:
    def __init__(self, node: Node) -> None:
        self.time = time.monotonic()


class Bridge(Part):
    """The link calls this part, in the middle of its own set-up and teardown."""

    name = "bridge"
    _is_renewing = False

    @dataclass
    class Record:
        lease: leases.Lease | None = None

    record: Record

    def _pause(self, cause: object) -> None:
        """Keep bridged jobs away for a while, or they would match here again at once. Other jobs still may."""
        self.node.warnings.set_for(_PAUSE_SECONDS, "bridge", f"no bridged job starts here for now: {cause}")

    async def plan(self, name: str, taken: Callable[[], set[str]]) -> links.Link:
        """Return the link that the run is to have. Its address is empty if DHCP is to give one."""
        policy, pool = self.run.spec.policy, self.run.spec.policy.pool
        assert policy.bridge
        self.node.shared(_LastUse).time = time.monotonic()
        try:
            bridge = await asyncio.to_thread(bridges.inspect, policy.bridge, policy.vlan)
            last = self.node.shared(NodeNetwork).last_address.get(policy.bridge)
            address = addresses.next_in_pool(pool, taken(), last) if pool else ""
        except Error as error:
            self._pause(error)
            raise CannotServe(str(error)) from None
        prefix, gateway = (pool.prefix, pool.gateway) if pool else (32, None)
        mac, mtu = addresses.mac(self.run.id, address), bridge.mtu  # a port with a smaller one would lower the bridge's
        return links.Link(name, address, None, mtu, mac, prefix, gateway, policy.bridge, bridge.is_ovs, policy.vlan)

    async def branch(self, link: links.Link) -> branches.Branch | None:
        """If the link's bridge runs spanning tree, return our branch of it, as soon as that forwards."""
        assert link.bridge
        try:
            bridge = await asyncio.to_thread(bridges.inspect, link.bridge, link.vlan)
            if not bridge.stp_seconds:
                return None
            branch = await asyncio.to_thread(bridges.ensure_branch, link, bridge)
            deadline = time.monotonic() + bridge.stp_seconds + _PAUSE_SECONDS
            while not await asyncio.to_thread(branch.forwards):
                if time.monotonic() > deadline:
                    raise Error(f"spanning tree does not let {branch.port} forward")
                await asyncio.sleep(0.25)
        except Error as error:
            self._pause(f"on {link.bridge}: {error}")
            raise
        return branch

    async def join(self, link: links.Link) -> links.Link:
        """Put the link on its bridge. Returns it with its address, which may now be a leased one."""
        network = self.node.shared(NodeNetwork)
        branch = await self.branch(link)
        if new := {link.bridge or "", *([branch.bridge] if branch else [])} - network.bridges:
            network.bridges |= new
            await network.ensure_firewall()
        try:
            await asyncio.to_thread(bridges.attach, link, branch)
            if not link.address:
                from ...network import dhcp

                async with self._client(link) as port:
                    self.record.lease = lease = await dhcp.acquire(port)
                return replace(link, address=lease.ip, prefix=lease.prefix, gateway=lease.gateway)
            if not self.run.spec.is_container:
                await asyncio.to_thread(links.raise_job_end, link, self.run.part(Namespace).path)
        except Error as error:
            self._pause(f"on {link.bridge}: {error}")
            raise
        return link

    @contextlib.asynccontextmanager
    async def _client(self, link: links.Link) -> AsyncIterator[Any]:
        """Open a DHCP socket on the job's end. Before and after a container's life, that is in the node's namespace."""
        from ...network import dhcp

        namespace = None if links.exists(link.peer) else self.run.part(Namespace).path
        name = await asyncio.to_thread(links.raise_job_end, link, namespace)
        with dhcp.client(name, link.mac, namespace) as port:
            yield port

    def keep_lease(self, link: links.Link) -> None:
        if self.record.lease and not self._is_renewing:
            self._is_renewing = True
            self.run.spawn("renewing a DHCP lease", self._renew(link))

    async def _renew(self, link: links.Link) -> None:
        """Renew the lease for as long as that works. Then cut the link, since the address may be another host's."""
        from ...network import dhcp

        while lease := self.record.lease:
            await asyncio.sleep(max(lease.renew_at - time.time(), _MIN_RETRY_SECONDS))
            try:
                async with self._client(link) as port:
                    self.record.lease = await dhcp.renew(port, lease)
                self.run.save()
            except (Error, OSError) as error:
                if (left := lease.expires - time.time()) > 0 and not isinstance(error, leases.Refused):
                    log.warning("%s: cannot renew its lease yet: %s", self.run, error)
                    await asyncio.sleep(min(left / 2, _MAX_RETRY_SECONDS))
                else:
                    self.record.lease = None
                    self.run.fail(AddressLost(f"its lease of {lease.ip} has ended: {error}"))
                    await asyncio.to_thread(links.cut, link.name)

    async def end_lease(self, link: links.Link) -> None:
        if lease := self.record.lease:
            from ...network import dhcp

            try:
                async with self._client(link) as port:
                    await dhcp.release(port, lease)
            except (Error, OSError) as error:
                log.warning("%s: cannot release %s, which will expire instead: %s", self.run, lease.ip, error)
            self.record.lease = None

    @classmethod
    def leftovers(cls, runs: Runs) -> Iterator[Callable[[], None]]:
        last_use, network = runs.node.shared(_LastUse), runs.node.shared(NodeNetwork)
        if any(run.spec.mode == "bridge" for run in runs.by_id.values()):
            last_use.time = time.monotonic()
            return
        for branch in branches.existing():
            if not branch.is_attached or time.monotonic() - last_use.time > _BRANCH_SECONDS:
                network.bridges.discard(branch.bridge)
                yield branch.delete
