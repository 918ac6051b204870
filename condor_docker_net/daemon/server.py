"""The daemon's socket. Every local user can reach it, so everything about a request is bounded."""

import asyncio
import contextlib
import os
import socket
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable

from ..core import Core, Peer, Reply, refusal
from ..kernel import processes
from ..logs import log
from ..network import namespaces
from ..wire import protocol

MAX_CONNECTIONS = 16  # at a time, for each supervisor and for each user
REQUESTS_PER_SECOND = 20
BURST = 100
MAX_OUTSIDER_BYTES = 4096  # only hooks have anything long to say
MAX_FIELDS = 100_000
TRANSFER_SECONDS = 30


def identify(core: Core, connection: socket.socket) -> Peer:
    """Return who has connected. Raises OSError if that process has gone."""
    with processes.peer(connection) as (pid, uid):
        parent = processes.parent_of(pid)
        supervisor = core.scheduler.supervisor_of(pid, uid, parent)
        return Peer(pid, uid, parent, parent and processes.parent_of(parent), supervisor, namespaces.is_ours(pid))


class Server:
    def __init__(self, core: Core, handle: Callable[..., Awaitable[Reply]]) -> None:
        self._core, self._handle = core, handle
        self._open: Counter[str] = Counter()  # connections, by caller
        self._paid_until: dict[str, float] = {}  # when each caller's requests so far will have been within the rate

    async def serve(self, listener: socket.socket) -> None:
        async for connection in accepted(listener):
            self._core.node.tasks.spawn("answering a request", self._converse(connection))

    def _caller(self, peer: Peer) -> str:
        """Return whose limits a request counts against. A hook has its supervisor's, which no user can use up."""
        if peer.supervisor and peer.on_host_network:
            return f"supervisor {peer.supervisor}"
        if (run := self._core.by_supervisor.get(peer.grandparent)) and not run.state.was_let_in:
            return f"supervisor {peer.grandparent}"  # the wrapper's child, which offers the namespace
        return f"user {peer.uid}"

    def _charge(self, caller: str) -> str | None:
        """Count a request, or return the limit that it exceeds."""
        now = time.monotonic()
        self._paid_until = {each: until for each, until in self._paid_until.items() if until > now}
        if self._open[caller] >= MAX_CONNECTIONS:
            return f"too many connections: the limit is {MAX_CONNECTIONS}"
        if (until := self._paid_until.get(caller, now) + 1 / REQUESTS_PER_SECOND) > now + BURST / REQUESTS_PER_SECOND:
            return f"too many requests: the limit is {REQUESTS_PER_SECOND} a second"
        self._paid_until[caller] = until
        return None

    async def _converse(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):  # the client has gone, or is too slow
            caller = self._caller(peer := identify(self._core, connection))
            if excess := self._charge(caller):
                return await _send(connection, refusal(excess))
            self._open[caller] += 1
            try:
                reply = await self._handle(peer, *await _receive(connection, peer))
                with contextlib.suppress(OSError):  # a quick client hangs up while we are still sending
                    await _send(connection, reply)
                    if reply.after:
                        await _read(connection, 1)
                if reply.after:
                    reply.after()
            except ValueError as error:
                await _send(connection, refusal(f"bad request: {error}"))
            finally:
                self._open -= Counter([caller])


async def accepted(listener: socket.socket) -> AsyncIterator[socket.socket]:
    listener.setblocking(False)
    while True:
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError as error:
            log.error("cannot accept a connection: %s", error)
            await asyncio.sleep(1)
            continue
        yield connection
        await asyncio.sleep(0)


def parse_request(body: bytes) -> list[bytes]:
    """Return a request's verb and arguments, or raise a ValueError that says what is wrong with it."""
    if body.count(b"\0") > MAX_FIELDS:
        raise ValueError(f"it has more than {MAX_FIELDS} fields")
    version, *fields = protocol.decode(body)
    if version != protocol.VERSION:
        raise ValueError(f"the daemon speaks protocol {protocol.VERSION.decode()}; run condor_docker_net setup")
    if not fields:
        raise ValueError("it has no verb")
    return fields


async def _receive(connection: socket.socket, peer: Peer) -> list[bytes]:
    length = protocol.body_length(await _read(connection, protocol.HEADER_BYTES))
    limit = protocol.MAX_REQUEST_BYTES if peer.supervisor else MAX_OUTSIDER_BYTES
    if length > limit:
        raise ValueError(f"it has {length} bytes, and the limit is {limit}")
    return parse_request(await _read(connection, length))


async def _read(connection: socket.socket, count: int) -> bytes:
    data = bytearray()
    async with asyncio.timeout(TRANSFER_SECONDS):
        while len(data) < count:
            chunk = await asyncio.get_running_loop().sock_recv(connection, min(count - len(data), 1 << 16))
            if not chunk:
                raise ConnectionResetError
            data += chunk
            await asyncio.sleep(0)
    return bytes(data)


async def _send(connection: socket.socket, reply: Reply) -> None:
    data = protocol.encode(reply.word, *reply.arguments)
    try:
        sent = socket.send_fds(connection, [data], reply.descriptors) if reply.descriptors else 0
    finally:
        for descriptor in reply.descriptors:
            os.close(descriptor)
    async with asyncio.timeout(TRANSFER_SECONDS):
        await asyncio.get_running_loop().sock_sendall(connection, data[sent:])
