"""The container that a Docker job is. Docker makes its namespace, and asks us, its network driver, for the link."""

import asyncio
import contextlib
import time
from dataclasses import dataclass
from pathlib import Path

from ...docker import create_options, engine
from ...network import links, namespaces
from .. import NodeNetwork, Part
from .bridge import Bridge
from .cgroup import POLL_SECONDS, START_SECONDS, Cgroup
from .devices import Devices
from .link import Link
from .namespace import Namespace


class Container(Part):
    name = "container"

    @dataclass
    class Record:
        endpoint: str | None = None  # Docker's name for the link
        sandbox: str | None = None  # where Docker pins the namespace

    record: Record

    async def create(self, arguments: list[str]) -> list[str]:
        """Prepare for `docker create`, and return its new arguments. A restart from a checkpoint comes here again."""
        run, request = self.run, create_options.parse(arguments)
        mode, network = "nat" if run.spec.mode == "node" else run.spec.mode, None
        if request.networks:
            mode = request.networks[0] if request.networks[0] in ("host", "none") else "docker"
        else:
            network = create_options.our_network(run.id) if run.spec.has_link else mode
        run.amend(is_container=True, mode=mode)
        as_slice = await asyncio.to_thread(engine.cgroup_driver) == "systemd"
        parent = await run.part(Cgroup).make_for_docker(request.cgroup_parent, as_slice=as_slice)
        if run.spec.has_link:  # the other parts start when Docker joins our network
            await self.node.shared(NodeNetwork).ensure_docker_network()
            await run.part(Devices).allocate()
            if (link := run.part(Link).record.link) and link.bridge:  # dockerd gives its drivers only 30 s
                await run.part(Bridge).branch(link)
        else:
            await run.start()
        return [*run.part(Devices).docker_options(), *request.amended(parent, network)]

    def before_start(self) -> None:
        """Prepare for `docker start`."""
        cgroup = self.run.part(Cgroup)
        cgroup.close_gate(cgroup.parent, cgroup.parent)
        if not self.run.spec.has_link:
            self.run.let_in()

    async def create_endpoint(self, endpoint: str) -> links.Link | None:
        self.record.endpoint = endpoint
        await self.run.part(Link).connect(None)
        return self.run.part(Link).ready

    async def join(self, sandbox: str) -> links.Link | None:
        self.record.sandbox = sandbox
        self.run.save()
        await self.run.start()
        self.run.let_in()
        await self.resume()
        return self.run.part(Link).ready

    def leave(self) -> None:
        self.record.sandbox = None

    async def start(self, pid: int | None) -> None:
        """Pin the container's namespace if it exists, or a restarted dockerd would destroy it and our link with it."""
        if self.record.sandbox and self._is_new():
            with contextlib.suppress(FileNotFoundError), namespaces.opened(self.record.sandbox) as descriptor:
                await self.run.part(Namespace).pin(descriptor)

    async def resume(self) -> None:
        """Start the parts again when the namespace appears. Docker 26 makes it after Join, and tells us nothing."""

        async def watch() -> None:
            deadline = time.monotonic() + START_SECONDS
            while self.record.sandbox and not self._identity() and time.monotonic() < deadline:
                await asyncio.sleep(POLL_SECONDS)
            if self._is_new():
                self.run.post("connecting a container", self.run.start)

        if self.record.sandbox and self.run.state.was_let_in:
            self.run.spawn("waiting for a container's namespace", watch())

    def _is_new(self) -> bool:
        return self._identity() not in (None, self.run.part(Namespace).identity)

    def _identity(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):  # the container has just gone
            if self.record.sandbox and namespaces.is_pinned(Path(self.record.sandbox)):
                return namespaces.identity(self.record.sandbox)
        return None
