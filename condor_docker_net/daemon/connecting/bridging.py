"""Jobs that are hosts on the site's network: their addresses, and their leases."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from ...errors import CannotServe, Error
from ...network import addresses, bridges, dhcp, links
from .. import journal
from ..node import Node
from ..run import Run
from . import enforcing

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 15
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1, 60


def pause(node: Node, error: Error) -> None:
    """Keep bridged jobs away for a while, or they would match here again at once. Other jobs are still welcome."""
    node.warnings.set_for(_PAUSE_SECONDS, "bridge", f"no bridged job starts here for now: {error}")


async def plan_link(node: Node, run: Run) -> links.Link:
    policy, pool = run.policy, run.policy.pool
    assert policy.bridge
    try:
        bridge = await asyncio.to_thread(bridges.inspect, policy.bridge, policy.vlan)
        address = addresses.next_in_pool(pool, node.addresses, node.last_bridged_address) if pool else ""
    except Error as error:
        pause(node, error)
        raise CannotServe(str(error)) from None
    node.last_bridged_address = address or node.last_bridged_address
    mac = addresses.mac(run.id, address)
    prefix, gateway = (pool.prefix, pool.gateway) if pool else (32, None)
    # A port with a smaller MTU would lower the bridge's.
    return links.Link(
        run.link_name, address, None, bridge.mtu, mac, prefix, gateway, policy.bridge, bridge.is_ovs, policy.vlan
    )


async def join(node: Node, run: Run) -> None:
    """Put the link on its bridge, and get it an address if it has none."""
    assert run.link
    try:
        await asyncio.to_thread(bridges.attach, run.link)
        if not run.link.address:
            async with _client(run) as port:
                run.lease = lease = await dhcp.acquire(port)
            run.link = replace(run.link, address=lease.ip, prefix=lease.prefix, gateway=lease.gateway)
            await enforcing.apply(run)
        elif not run.is_container:
            await asyncio.to_thread(links.raise_job_end, run.link, run.namespace)
    except Error as error:
        pause(node, Error(f"on {run.link.bridge}: {error}"))
        raise


@contextlib.asynccontextmanager
async def _client(run: Run) -> AsyncIterator[Any]:
    """Before and after a container's life, the job's end is in the node's namespace."""
    assert run.link
    namespace = None if links.exists(run.link.peer) else run.namespace
    name = await asyncio.to_thread(links.raise_job_end, run.link, namespace)
    with dhcp.client(name, run.link.mac, namespace) as port:
        yield port


async def keep_lease(run: Run) -> str:
    """Returns only if the lease is lost, with the reason."""
    while lease := run.lease:
        await asyncio.sleep(max(lease.renew_at - time.time(), _MIN_RETRY_SECONDS))
        try:
            async with _client(run) as port:
                run.lease = await dhcp.renew(port, lease)
            journal.save(run)
        except (Error, OSError) as error:
            left = lease.expires - time.time()
            if left <= 0 or isinstance(error, dhcp.Refused):
                run.lease = None
                return f"its lease of {lease.ip} has ended: {error}"
            log.warning("%s: cannot renew its lease yet: %s", run, error)
            await asyncio.sleep(min(left / 2, _MAX_RETRY_SECONDS))
    return "it has no lease"


async def release(run: Run) -> None:
    if run.lease:
        try:
            async with _client(run) as port:
                await dhcp.release(port, run.lease)
        except (Error, OSError) as error:
            log.warning("%s: cannot release %s, which will expire instead: %s", run, run.lease.ip, error)
        run.lease = None
