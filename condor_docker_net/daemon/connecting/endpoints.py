"""Answering Docker, as its network driver."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from ...errors import BadRequest, CannotServe, Error
from ...hooks.protocol import HOLD_MARK
from ...network.links import Link
from .. import journal, life
from ..adopted import guests
from ..extensions import hook_running
from ..node import Node
from . import containers, wiring

T = TypeVar("T")


class Endpoints:
    """The driver's requests, carried from its threads into the event loop."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._loop = asyncio.get_running_loop()

    def create(self, run_id: str, endpoint: str, guest_ports: str | None) -> Link:
        return self._in_loop(self._create(run_id, endpoint, guest_ports))

    def join(self, endpoint: str, namespace: str) -> Link:
        return self._in_loop(self._join(endpoint, namespace))

    def leave(self, endpoint: str) -> None:
        self._in_loop(self._leave(endpoint))

    def delete(self, endpoint: str) -> None:
        self._in_loop(self._delete(endpoint))

    def _in_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _create(self, run_id: str, endpoint: str, guest_ports: str | None) -> Link:
        run = self._node.runs.get(run_id)
        if not run or not (run.is_container and run.link if guest_ports is None else run.namespace_ready):
            raise Error("this network is only for the containers that HTCondor starts")
        if run.ending.is_set():  # which holds the lock while it waits for Docker
            raise Error(f"{run} has ended")
        async with run.lock:
            if run.ended is not None:
                raise Error(f"{run} has ended")
            if guest_ports is not None:
                return await guests.link(self._node, run, endpoint, guest_ports)
            self._node.by_endpoint.pop(run.endpoint or "", None)
            run.endpoint = endpoint
            self._node.by_endpoint[endpoint] = run
            return await wiring.make_link(self._node, run, None)

    async def _join(self, endpoint: str, namespace: str) -> Link:
        run = self._node.by_endpoint.get(endpoint)
        if run and endpoint in run.adopted.guests:
            return run.adopted.guests[endpoint].link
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
            has_namespace = await containers.take_namespace(self._node, run)
            try:
                if run.refusal:
                    raise CannotServe(run.refusal)
                await hook_running.start(self._node, run, run.namespace if has_namespace else None)
            except (BadRequest, CannotServe) as error:
                life.turn_away(self._node, run, str(error), hold=isinstance(error, BadRequest))
                raise Error(f"{HOLD_MARK if run.hold_reason else ''}{error}") from None
            if not has_namespace:
                self._node.spawn(containers.adopt_namespace(self._node, run))
            life.watch(self._node, run)
            return run.link

    async def _leave(self, endpoint: str) -> None:
        if (run := self._node.by_endpoint.get(endpoint)) and run.endpoint == endpoint:
            run.container_namespace = None
            await run.relays.close()

    async def _delete(self, endpoint: str) -> None:
        """A job's own link stays until its counters have been read."""
        if (run := self._node.by_endpoint.get(endpoint)) and endpoint in run.adopted.guests:
            await guests.unlink(self._node, run, endpoint)
