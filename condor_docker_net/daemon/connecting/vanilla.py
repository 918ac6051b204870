"""Connecting the jobs that go through the job wrapper."""

import asyncio
import contextlib
import logging
import os
import time
from pathlib import Path

from ... import paths
from ...devices import Runtime
from ...errors import Error
from ...hooks import protocol
from ...network import hostnames, links, namespaces
from ...system import replace_file
from .. import journal, life
from ..extensions import allocating, granting, hook_running
from ..node import Node
from ..processes import Peer
from ..run import Run
from ..server import Reply
from . import wiring

log = logging.getLogger(__name__)


async def enter(node: Node, run: Run, peer: Peer) -> Reply:
    """The first wrapper, a restart from a checkpoint and an ssh session all come this way."""
    if not run.has_namespace:
        await asyncio.to_thread(node.parent(run).adopt, peer.pid, run.starter, sockets=True)
        wiring.count_at_sockets(node, run)
        await _launch(node, run)
        _let_in(node, run)
        return Reply(protocol.OK, surroundings(node, run))
    if not run.namespace_ready:
        # Moving a process takes the kernel some 20 ms of waiting, in which we can connect the job.
        run.placing = asyncio.create_task(_place_early(node, run, peer))
        if not run.privileged:
            return Reply(protocol.CREATE)
        await _plug_in(node, run, None)
    if run.duties:
        node.parent(run).make()
        await _launch(node, run)
    if run.privileged:
        return Reply(protocol.HELPER, surroundings(node, run))
    return await hand_over(node, run, peer)


async def _place_early(node: Node, run: Run, peer: Peer) -> int | None:
    """Returns the pid if it is in the run's cgroups now. If not, `hand_over` tries again, and reports it."""
    with contextlib.suppress(Error, OSError):
        await asyncio.to_thread(node.parent(run).adopt, peer.pid, run.starter, sockets=False)
        return peer.pid
    return None


async def _launch(node: Node, run: Run) -> None:
    """The admin's plugins and hooks, before the job's first instruction."""
    if not run.connected:
        await allocating.allocate(node, run, Runtime.VANILLA)
        await granting.lend_interfaces(run)
        await hook_running.start(node, run, run.namespace if run.has_namespace else None)


async def offer(node: Node, run: Run, peer: Peer) -> Reply:
    """Take the caller's namespace for the run's, unless another wrapper was quicker."""
    if not run.namespace_ready:
        with namespaces.opened(namespaces.of_process(peer.pid)) as offered:
            holder = node.namespaces.get(namespaces.identity(f"/proc/self/fd/{offered}"))
            # The kernel gives the number of a namespace that has gone to the next.
            if peer.on_host_network or (holder and holder is not run and _pins(holder, offered)):
                raise Error("the offered namespace is not a new one")
            await _plug_in(node, run, offered)
    return Reply(protocol.OK)


def _pins(run: Run, namespace: int) -> bool:
    return run.namespace.exists() and run.namespace.samefile(f"/proc/self/fd/{namespace}")


async def _plug_in(node: Node, run: Run, namespace: int | None) -> None:
    began = time.perf_counter()
    await asyncio.to_thread(namespaces.pin, namespace, run.namespace)
    node.note_namespace(run)
    if run.link:
        await wiring.make_link(node, run, run.namespace)
    else:
        await asyncio.to_thread(links.configure_inside, None, run.namespace)
    if Path("/etc/hosts").exists():
        hosts = hostnames.private_hosts(run.link, node.config.site.get("FULL_HOSTNAME", ""))
        replace_file(run.hosts_file, hosts, 0o644)
    await run.relays.close()
    wiring.open_loopback(run, run.namespace)
    wiring.open_services(run)
    run.namespace_ready = True
    journal.save(run)
    if run.host_ports:
        await wiring.ensure_firewall(node)
    log.info("%s is connected after %.2f ms", run, 1000 * (time.perf_counter() - began))


def _addresses(node: Node, run: Run) -> dict[str, str]:
    """Only a job that asked to be reachable is told where; any other's environment stays as it was."""
    if not run.published and run.mode != "bridge":
        return {}
    host = run.address if run.mode == "bridge" else node.uplink.address
    values = {"ADDRESS": run.address, "HOST": host} | {f"PORT_{name}": port for name, port in run.published.items()}
    return {f"DOCKER_NET_{name}": str(value) for name, value in values.items() if value}


async def hand_over(node: Node, run: Run, peer: Peer) -> Reply:
    """Give the caller what it needs to enter; when it hangs up, see whether it did."""

    def verify() -> None:
        with contextlib.suppress(OSError):  # it has ended
            if run.ended is None and namespaces.is_ours(peer.pid):
                life.give_up(node, run, "the job did not enter its namespace")

    if not run.placing or await run.placing != peer.pid:
        await asyncio.to_thread(node.parent(run).adopt, peer.pid, run.starter, sockets=False)
    run.placing = None
    _let_in(node, run)
    return Reply(protocol.OK, surroundings(node, run), descriptors(run, user=not run.privileged), verify)


def descriptors(run: Run, *, user: bool) -> list[int]:
    """New ones, for the run's network namespace and perhaps for the user namespace that owns it."""
    network = os.open(run.namespace, os.O_RDONLY)
    return [network, namespaces.owner(network)] if user else [network]


def surroundings(node: Node, run: Run) -> list[bytes]:
    """The arguments for hooks.entering.enter."""
    mounts = [(protocol.WRITABLE, str(run.hosts_file), "/etc/hosts")] if run.hosts_file.exists() else []
    for mount in (*run.grant.nodes, *run.grant.mounts) if not run.is_container else ():
        mounts.append((protocol.READ_ONLY if mount.read_only else protocol.WRITABLE, mount.source, mount.target))
    variables = _addresses(node, run) | run.grant.environment
    if run.policy.containers:
        # A link, as a restarted daemon has a new socket. Should dockerd's be missing, DOCKER_HOST still leads to ours.
        mounts.append((protocol.IF_POSSIBLE, str(paths.PROXY_LINK), protocol.DOCKER_SOCKET))
        variables["DOCKER_HOST"] = f"unix://{paths.PROXY_SOCKET}"
    words = [*(word for mount in mounts for word in mount), "", *map("=".join, variables.items())]
    return [os.fsencode(word) for word in words]


def _let_in(node: Node, run: Run) -> None:
    node.parent(run).set_cpu_weight(run.cpu_weight)
    run.connected = True
    journal.save(run)
    life.watch(node, run)
