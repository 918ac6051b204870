"""Connecting Docker jobs: Docker makes the namespace, and asks us, its network driver, for the link."""

import asyncio
import contextlib
import time
from collections.abc import Coroutine
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from ..cgroups import gate, naming, slices
from ..errors import Error
from ..hooks.protocol import DOCKER_NETWORK
from ..network import docker_arguments, docker_engine, namespaces
from ..network.links import Link
from . import journal, life, wiring
from .node import Node
from .run import Run

_START_SECONDS = 120
_POLL_SECONDS = 0.005

T = TypeVar("T")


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
        await _ensure_network(node)
    return request.amended(cgroup_parent, network)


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
    node.cgroup_bases.add(parent.path.parent)
    if not (run.slice and node.layout.is_v2):
        parent.make("cpu")
        parent.set_cpu_weight(run.cpu_weight)
    return run.slice or run.cgroup


async def _ensure_network(node: Node) -> None:
    async with node.docker_lock:
        await asyncio.to_thread(docker_engine.ensure_network)


def start(node: Node, run: Run) -> None:
    """The starter is about to run `docker start`."""
    if gate.is_needed(node.parent(run)):
        try:
            gate.close(node.parent(run))
        except OSError as error:
            run.add_gap(f"block I/O ends at the last sample: {error}")
        else:
            node.spawn(mind_gate(node, run))
    run.connected = True
    journal.save(run)
    life.watch(node, run)


async def mind_gate(node: Node, run: Run) -> None:
    parent = node.parent(run)
    deadline = time.monotonic() + _START_SECONDS
    try:
        while run.ended is None and not gate.catch(parent):
            if time.monotonic() > deadline:
                raise TimeoutError("the container was slow to start")
            await asyncio.sleep(_POLL_SECONDS)
    except OSError as error:
        run.add_gap(f"block I/O ends at the last sample: {error}")
    finally:
        gate.release(parent)


async def adopt_namespace(run: Run) -> None:
    """Pin the container's namespace, or a restarted dockerd would destroy it and our link with it.

    Docker 26 makes the namespace only after Join, and tells us nothing more; so watch for it.
    """
    namespace = Path(run.container_namespace or "")
    deadline = time.monotonic() + _START_SECONDS
    while run.ended is None and run.container_namespace and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if namespaces.is_pinned(namespace):
                with namespaces.opened(namespace) as descriptor:
                    namespaces.pin(descriptor, run.namespace)
                wiring.open_loopback(run, run.namespace)
                return
        await asyncio.sleep(_POLL_SECONDS)


class Endpoints:
    """The driver's requests, carried from its threads into the event loop."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._loop = asyncio.get_running_loop()

    def create(self, run_id: str, endpoint: str) -> Link:
        return self._in_loop(self._create(run_id, endpoint))

    def join(self, endpoint: str, namespace: str) -> Link:
        return self._in_loop(self._join(endpoint, namespace))

    def leave(self, endpoint: str) -> None:
        self._in_loop(self._leave(endpoint))

    def _in_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _create(self, run_id: str, endpoint: str) -> Link:
        run = self._node.runs.get(run_id)
        if not run or not run.is_container or not run.link:
            raise Error("this network is only for the containers that HTCondor starts")
        async with run.lock:
            if run.ended is not None:
                raise Error(f"{run} has ended")
            self._node.by_endpoint.pop(run.endpoint or "", None)
            run.endpoint = endpoint
            self._node.by_endpoint[endpoint] = run
            return await wiring.make_link(self._node, run, None)

    async def _join(self, endpoint: str, namespace: str) -> Link:
        run = self._node.by_endpoint.get(endpoint)
        if not run or not run.link:
            raise Error("the endpoint belongs to no running job")
        async with run.lock:
            if run.ended is not None:
                raise Error(f"{run} has ended")
            await run.relays.close()
            run.container_namespace = namespace
            wiring.open_services(run)
            journal.save(run)
            if run.host_ports:
                await wiring.ensure_firewall(self._node)
            self._node.spawn(adopt_namespace(run))
            life.watch(self._node, run)
            return run.link

    async def _leave(self, endpoint: str) -> None:
        if run := self._node.by_endpoint.get(endpoint):
            run.container_namespace = None
            await run.relays.close()
