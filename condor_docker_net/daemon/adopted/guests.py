"""The containers that a vanilla job starts.

The job's Docker clients reach dockerd through a proxy, which asks here what to add to each new container.
"""

import asyncio
import contextlib
import logging
import socket
import time
from collections import Counter

from ... import paths
from ...cgroups import moving
from ...errors import Error
from ...hooks import protocol
from ...network import docker_engine, guests, namespaces
from ...network.links import Link
from .. import journal, processes
from ..connecting import containers
from ..node import Node
from ..processes import Peer
from ..run import Run
from ..server import Reply, accepted
from . import adopting

log = logging.getLogger(__name__)

MAX_PROXIES = 128  # at a time, for each job and each user outside one
_TIDY_EVERY = 16
_CREATING_SECONDS = 600


async def serve(node: Node, listener: socket.socket) -> None:
    proxies: Counter[str] = Counter()
    async for connection in accepted(listener):
        node.spawn(_proxy(node, connection, proxies))


async def _proxy(node: Node, connection: socket.socket, proxies: Counter[str]) -> None:
    """A process for each connection, with the caller's own ids and in its cgroups.

    So it can do nothing that the caller could not, is charged to the job, and outlives this daemon.
    """
    with connection, contextlib.suppress(OSError):
        peer = processes.identify(connection)
        run = node.run_of(peer.pid)
        # A process that was orphaned still comes this way, and is passed through.
        wanted = run.policy.containers if run else node.settings.containers.constant is not False
        key = run.id if run else str(peer.uid)
        if not wanted or proxies[key] >= MAX_PROXIES:
            return
        place = moving.place_of(peer.pid, set(node.layout.mounts))
        with namespaces.inside(namespaces.of_process(peer.pid)):
            argv = [str(paths.LIBEXEC / "docker-proxy"), str(connection.fileno())]
            proxy = processes.start(argv, ids_of=connection, ended=lambda: proxies.subtract([key]))
        proxies[key] += 1
        assert proxy.stdin
        with proxy.stdin as gun:
            await asyncio.to_thread(moving.put, node.layout, proxy.pid, place)
            gun.write(b"go")


def _run_of_proxy(node: Node, peer: Peer) -> Run | None:
    run = node.run_of(peer.pid)
    if run and (not run.policy.containers or run.ended is not None):
        raise Error(f"{run} has ended, or DOCKER_NET_CONTAINERS is not true for it")
    return run


async def create_network(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    """The reply has the run's id, and whether the network is to be closed off from the node's."""
    if not (run := _run_of_proxy(node, peer)):
        return Reply(protocol.PASS)
    run.adopted.creates_containers = True
    journal.save(run)
    return Reply(protocol.OK, [run.id.encode(), b"closed" if run.has_namespace else b""])


async def create_container(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    """The arguments are its networks. The reply has the run's id, the cgroup parent, and whether to link it."""
    if not (run := _run_of_proxy(node, peer)):
        return Reply(protocol.PASS)
    reach = {name: await asyncio.to_thread(docker_engine.reach, name) for name in map(bytes.decode, arguments[:32])}
    foreign = [name for name, kind in reach.items() if kind == docker_engine.FOREIGN]
    if foreign and run.has_namespace and (run.policy.restrictions or run.mode == "none"):
        raise Error(f"on the network {foreign[0][:100]} the container would escape the network policy of {run}")
    outside = bool(foreign) or not run.has_namespace
    linked = not outside and docker_engine.OPEN in reach.values()
    as_slice = await asyncio.to_thread(docker_engine.cgroup_driver) == "systemd"
    if linked:
        await containers.ensure_network(node)
    async with run.lock:
        run.adopted.creates_containers = True
        if run.adopted.count % _TIDY_EVERY == 0 or len(run.adopted.current) >= adopting.MAX_ADOPTIONS:
            await _retire_removed(node, run)
        adoption = await adopting.begin(node, run, peer.uid, as_slice=as_slice)
        if outside:
            adopting.count_at_sockets(node, run, adoption)
            adopting.name_unapplied(run)
        if as_slice:
            run.add_gap("MemoryPeakBytes is sampled across the job and its containers, and may miss a joint spike")
        journal.save(run)
    return Reply(protocol.OK, [run.id.encode(), (adoption.slice or adoption.cgroup).encode(), b"linked" * linked])


async def _retire_removed(node: Node, run: Run) -> None:
    in_use = set((await asyncio.to_thread(docker_engine.containers_of, run.id)).values())
    for adoption in [each for each in run.adopted.current if not each.pid]:
        settled = adoption.has_started or time.time() - adoption.made > _CREATING_SECONDS
        if settled and (adoption.slice or adoption.cgroup) not in in_use:
            await adopting.retire(node, run, adoption)


async def start_container(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    if not (run := _run_of_proxy(node, peer)):
        return Reply(protocol.PASS)
    cgroup_parent = await asyncio.to_thread(docker_engine.stopped_under, arguments[0].decode(errors="replace"))
    for adoption in run.adopted.current:
        if cgroup_parent == (adoption.slice or adoption.cgroup):
            adoption.has_started = True
            containers.close_gate(node, run, adopting.cgroup_of(node, adoption), node.adopted(run))
    return Reply(protocol.OK)


async def note_build(node: Node, peer: Peer, arguments: list[bytes]) -> Reply:
    if run := _run_of_proxy(node, peer):
        run.add_gap("what dockerd itself does for the job, as in a pull or a build, is not counted")
    return Reply(protocol.OK)


async def link(node: Node, run: Run, endpoint: str, ports: str) -> Link:
    """The caller holds the run's lock."""
    adopted = run.adopted
    others = [guest for known, guest in adopted.guests.items() if known != endpoint]
    guest = adopted.guests[endpoint] = guests.plan(endpoint, ports, others, run.link.mtu if run.link else 1500)
    node.by_endpoint[endpoint] = run
    journal.save(run)
    await asyncio.to_thread(guests.route, run.namespace, [*others, guest])
    await asyncio.to_thread(guests.connect, run.namespace, guest)
    adopted.forwarded |= guests.traffic(run.namespace)
    return guest.link


async def unlink(node: Node, run: Run, endpoint: str) -> None:
    """Not under the run's lock, which the run's end holds while it removes its containers."""
    guest = run.adopted.guests.pop(endpoint)
    node.by_endpoint.pop(endpoint, None)
    await asyncio.to_thread(guests.disconnect, guest)
    if guest.ports:
        with contextlib.suppress(Error, OSError):  # the namespace has gone
            guests.route(run.namespace, run.adopted.guests.values())


def end_containers(run: Run) -> None:
    """Safe to repeat. Those that the job made are removed; those that it adopted are only stopped."""
    adopted = run.adopted
    for adoption in adopted.current:
        if adoption.container and run.ended is None:  # afterwards its owner may have started it again
            docker_engine.kill(adoption.container)
        adopting.drop_anchor(adoption)
    if adopted.creates_containers:
        # `docker commit` passes our label on to an image, and so to containers that are not the job's.
        ours = {adoption.slice or adoption.cgroup for adoption in adopted.current}
        found = docker_engine.containers_of(run.id)
        docker_engine.remove([container for container, parent in found.items() if parent in ours], run.id)
    for guest in list(adopted.guests.values()):
        guests.disconnect(guest)
