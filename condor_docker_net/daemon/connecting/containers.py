"""Connecting Docker jobs: Docker makes the namespace, and asks us, its network driver, for the link."""

import asyncio
import time
from pathlib import Path, PurePosixPath

from ...cgroups import gate, naming, slices
from ...cgroups.parent import Parent
from ...devices import Runtime
from ...hooks.protocol import DOCKER_NETWORK
from ...network import docker_arguments, docker_engine, namespaces
from .. import journal
from ..counting import meter, sampling
from ..extensions import allocating, granting, hook_running
from ..node import Node
from ..run import Run
from . import wiring

_START_SECONDS = 120
_POLL_SECONDS = 0.005
_WAIT_SECONDS = 0.025


async def create(node: Node, run: Run, arguments: list[str]) -> list[str]:
    """The arguments for `docker create`. A restart from a checkpoint comes here again."""
    request = docker_arguments.parse(arguments)
    run.is_container = True
    network = None
    if request.networks:
        run.mode = request.networks[0] if request.networks[0] in ("host", "none") else "docker"
    elif run.mode in ("host", "none"):
        network = run.mode
    else:
        network = docker_arguments.our_network(run.id)
    cgroup_parent = await _make_parent(node, run, request.cgroup_parent)
    if run.mode in ("host", "docker"):
        wiring.count_at_sockets(node, run)
    journal.save(run)
    if run.mode in ("nat", "bridge"):
        await ensure_network(node)
    await allocating.allocate(node, run, Runtime.DOCKER)
    if run.mode not in ("nat", "bridge"):  # else when Docker joins our network
        await hook_running.start(node, run, None)
    return [*granting.for_docker(run), *request.amended(cgroup_parent, network)]


def refuse(arguments: list[str]) -> list[str]:
    """Arguments for a container on a network that does not exist. The DOCKER hook turns that into a requeue.

    It is the only way back to idle from here: the starter holds a job whose `create` fails, and does not act
    on a shutdown while it waits for one.
    """
    return docker_arguments.parse(arguments).amended("", f"{DOCKER_NETWORK}-refused")


async def _make_parent(node: Node, run: Run, site_parent: str | None) -> str:
    if await asyncio.to_thread(docker_engine.cgroup_driver) == "systemd":
        run.slice = slices.name(site_parent, run.id)
        run.cgroup = str(slices.path(run.slice))
        journal.save(run)
        await asyncio.to_thread(slices.start, run.slice, run.cpu_weight)
    elif site_parent:
        run.cgroup = str(PurePosixPath("/", site_parent, naming.LEAF.format(run.starter)))
        journal.save(run)
    parent = node.parent(run)
    node.note_cgroups(run)
    node.cgroup_bases.add(parent.path.parent)
    if not (run.slice and node.layout.is_v2):
        parent.make("cpu")
        parent.set_cpu_weight(run.cpu_weight)
    return run.slice or run.cgroup


async def ensure_network(node: Node) -> None:
    async with node.docker_lock:
        await asyncio.to_thread(docker_engine.ensure_network)


def start(node: Node, run: Run) -> None:
    """The starter is about to run `docker start`."""
    close_gate(node, run, node.parent(run), node.parent(run))
    run.connected = True
    journal.save(run)
    sampling.start(node, run)


def close_gate(node: Node, run: Run, parent: Parent, keeper: Parent) -> None:
    if gate.is_needed(parent):
        try:
            gate.close(parent)
        except OSError as error:
            run.add_gap(f"block I/O ends at the last sample: {error}")
        else:
            node.spawn(mind_gate(run, parent, keeper))


async def mind_gate(run: Run, parent: Parent, keeper: Parent) -> None:
    deadline = time.monotonic() + _START_SECONDS
    try:
        while run.ended is None and gate.is_closed(parent):
            if (is_near := gate.is_approached(parent)) and gate.catch(parent, keeper):
                break
            if run.lock.locked():  # the admin's hooks take their time
                deadline = time.monotonic() + _START_SECONDS
            if time.monotonic() > deadline:
                raise TimeoutError("the container was slow to start")
            await asyncio.sleep(_POLL_SECONDS if is_near else _WAIT_SECONDS)
    except OSError as error:
        run.add_gap(f"block I/O ends at the last sample: {error}")
    finally:
        gate.release(parent)


async def adopt_namespace(node: Node, run: Run) -> None:
    """Pin the container's namespace, or a restarted dockerd would destroy it and our link with it.

    Docker 26 makes the namespace only after Join, and tells us nothing more; so watch for it.
    """
    deadline = time.monotonic() + _START_SECONDS
    while run.ended is None and run.container_namespace and time.monotonic() < deadline:
        if await take_namespace(node, run):
            return
        await asyncio.sleep(_POLL_SECONDS)


async def take_namespace(node: Node, run: Run) -> bool:
    """False if it is not there yet."""
    namespace = Path(run.container_namespace or "")
    try:
        if not namespaces.is_pinned(namespace):
            return False
        with namespaces.opened(namespace) as descriptor:
            if not namespaces.is_pinned(run.namespace) or not namespace.samefile(run.namespace):
                meter.read_traffic(run)
                await asyncio.to_thread(granting.take_interfaces_back, run)  # from before a checkpoint
                namespaces.pin(descriptor, run.namespace)
                node.note_namespace(run)
    except OSError:
        return False
    wiring.open_loopback(run, run.namespace)
    await granting.lend_interfaces(run)
    return True
