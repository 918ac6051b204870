"""Vanilla jobs that use Docker.

With DOCKER_NET_CONTAINERS, a job's clients reach dockerd through a proxy, which asks here what to add to each new
container. Without it nothing of ours is between them, and we can only name the gap.
"""

import asyncio
import contextlib
import socket
import subprocess
from collections import Counter

from .. import paths
from ..cgroups import placement
from ..core import PASS, Core, NodeNetwork, Peer, Reply, Run, Verbs, reply
from ..core.parts import Cgroup, Guests, Namespace, run_of
from ..docker import engine
from ..errors import Error
from ..kernel import children, processes
from ..logs import log
from ..network import listeners, namespaces
from .server import accepted, identify

MAX_PROXIES = 128  # at a time, for each job and each user outside one
_UNCOUNTED = "the job used Docker, and what its containers did is not counted; see DOCKER_NET_CONTAINERS"


async def serve_proxies(core: Core, listener: socket.socket) -> None:
    proxies: Counter[str] = Counter()
    async for connection in accepted(listener):
        core.node.tasks.spawn("starting a Docker proxy", _start_proxy(core, connection, proxies))


async def _start_proxy(core: Core, connection: socket.socket, proxies: Counter[str]) -> None:
    """Start a process for one connection, with the caller's own ids and in its cgroups.

    So it can do nothing that the caller could not, is charged to the job, and outlives this daemon.
    """
    with connection, contextlib.suppress(ProcessLookupError, FileNotFoundError, BrokenPipeError):  # the caller has gone
        peer, layout = identify(core, connection), core.node.layout
        run = run_of(core, peer.pid)
        # A process that was orphaned still comes this way, and is passed through.
        if not (run.spec.policy.containers if run else core.node.settings.containers.constant is not False):
            return
        if proxies[key := run.id if run else str(peer.uid)] >= MAX_PROXIES:
            log.warning("%s has %d connections to Docker, which is the limit", run or f"uid {key}", MAX_PROXIES)
            return
        place, (_, uid, gid) = placement.place_of(peer.pid, set(layout.mounts)), processes.credentials(connection)
        # With the marker, the proxy's address space would count against the job's limit.
        groups = set(processes.peer_groups(connection)) - {run and run.spec.marker_group}
        ids = {"user": uid, "group": gid, "extra_groups": groups}
        argv = [str(paths.LIBEXEC / "docker-proxy"), str(connection.fileno())]
        proxies[key] += 1
        try:
            inside, files = namespaces.inside(namespaces.of_process(peer.pid)), [connection.fileno()]
            proxy = await children.start(
                argv, lambda: proxies.subtract([key]), inside, stdin=subprocess.PIPE, pass_fds=files, **ids
            )
        except OSError:
            proxies[key] -= 1
            raise
        assert proxy.stdin
        with proxy.stdin as signal:
            await asyncio.to_thread(placement.put, layout, proxy.pid, place)
            signal.write(b"go")


def _run_of_proxy(core: Core, peer: Peer) -> Run | None:
    run = run_of(core, peer.pid)
    if run and (not run.spec.policy.containers or run.is_over):
        raise Error(f"{run} has ended, or DOCKER_NET_CONTAINERS is not true for it")
    return run


async def _create_network(core: Core, peer: Peer) -> Reply:
    """Reply with the run's id, and whether the network is to be closed off from the node's."""
    if not (run := _run_of_proxy(core, peer)):
        return PASS
    run.part(Guests).note_use()
    return reply(run.id, "closed" * run.spec.has_namespace)


async def _create_container(core: Core, peer: Peer, *networks: bytes) -> Reply:
    """Reply with the run's id, the container's cgroup parent, whether to link it, its extra group, and its init."""
    if not (run := _run_of_proxy(core, peer)):
        return PASS
    names = [name.decode(errors="replace") for name in networks[:32]]
    reach = {name: await asyncio.to_thread(engine.reach, name) for name in names}
    foreign = [name for name, kind in reach.items() if kind == engine.FOREIGN]
    if foreign and run.spec.has_namespace and run.spec.restrictions:
        raise Error(f"on the network {foreign[0][:100]} the container would escape the network policy of {run}")
    outside = bool(foreign) or not run.spec.has_namespace
    if linked := not outside and engine.OPEN in reach.values():
        await core.node.shared(NodeNetwork).ensure_docker_network()
    as_slice = await asyncio.to_thread(engine.cgroup_driver) == "systemd"
    parent, group = await run.part(Guests).add(peer.uid, as_slice=as_slice, outside=outside), run.spec.marker_group
    init = bool(group) and run.spec.policy.container_init
    return reply(run.id, parent, "linked" * linked, str(group or ""), "init" * init)


async def _start_container(core: Core, peer: Peer, name: bytes) -> Reply:
    if not (run := _run_of_proxy(core, peer)):
        return PASS
    parent = await asyncio.to_thread(engine.stopped_under, name.decode(errors="replace"))
    run.mailbox.check_open()
    run.part(Guests).before_start(parent)
    return reply()


async def _note_build(core: Core, peer: Peer) -> Reply:
    if run := _run_of_proxy(core, peer):
        run.add_gap("what dockerd itself does for the job, as in a pull or a build, is not counted")
    return reply()


async def watch_uncounted_use(core: Core) -> None:
    """Whenever dockerd reports new work, look for jobs that are connected to it without our proxy."""

    def follow() -> None:
        for _ in engine.new_work():
            for namespace in core.parts(Namespace):
                run, spec = namespace.run, namespace.run.spec
                is_unwatched = not spec.is_container and not spec.policy.containers and _UNCOUNTED not in run.state.gaps
                if is_unwatched and run.state.was_let_in and not run.is_over and _uses_docker(namespace):
                    loop.call_soon_threadsafe(run.add_gap, _UNCOUNTED)

    loop = asyncio.get_running_loop()
    try:
        await asyncio.to_thread(follow)
    except Error as error:  # dockerd is away
        log.debug("%s", error)


def _uses_docker(namespace: Namespace) -> bool:
    with contextlib.suppress(OSError), namespaces.inside(namespace.path if namespace.identity else None):
        if (clients := listeners.unix_clients(b"/docker.sock")) and not namespace.identity:
            return any(processes.holds_socket(pid, clients) for pid in namespace.run.part(Cgroup).parent.processes())
        return bool(clients)
    return False  # it has just ended


VERBS: Verbs = {
    "container-create": (_create_container, None),
    "container-start": (_start_container, 1),
    "network-create": (_create_network, 0),
    "docker-work": (_note_build, 0),
}
