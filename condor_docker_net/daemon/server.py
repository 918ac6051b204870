"""The daemon's socket. Every local user can reach it, so everything about a request is bounded."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from ..hooks import protocol
from . import processes
from .node import Node
from .processes import Peer

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 16  # at a time, for each starter and for each user
REQUESTS_PER_SECOND = 20
BURST = 100
MAX_OUTSIDER_BYTES = 4096  # only hooks have anything long to say
MAX_FIELDS = 100_000
TRANSFER_SECONDS = 30


@dataclass(frozen=True)
class Reply:
    word: bytes
    arguments: Sequence[bytes] = ()
    descriptors: Sequence[int] = ()  # closed once they are sent
    after: Callable[[], None] | None = None  # called when the client hangs up


def refusal(reason: str) -> Reply:
    return Reply(protocol.REFUSED, [reason.encode(errors="replace")])


@dataclass
class Allowance:
    """A token bucket, and the number of connections that are open."""

    connections: int = 0
    tokens: float = BURST
    filled: float = field(default_factory=time.monotonic)

    def refill(self) -> None:
        now = time.monotonic()
        self.tokens = min(BURST, self.tokens + (now - self.filled) * REQUESTS_PER_SECOND)
        self.filled = now

    def admit(self) -> str | None:
        self.refill()
        if self.connections >= MAX_CONNECTIONS:
            return f"too many connections: the limit is {MAX_CONNECTIONS}"
        if self.tokens < 1:
            return f"too many requests: the limit is {REQUESTS_PER_SECOND} a second"
        self.tokens -= 1
        self.connections += 1
        return None


class Server:
    def __init__(self, node: Node, handle: Callable[[Node, Peer, bytes, list[bytes]], Awaitable[Reply]]) -> None:
        self._node = node
        self._handle = handle
        self._allowances: dict[tuple[str, int], Allowance] = {}
        self._swept = time.monotonic()

    async def serve(self, listener: socket.socket) -> None:
        async for connection in accepted(listener):
            self._node.spawn(self._converse(connection))

    def _allowance(self, peer: Peer) -> Allowance:
        """A hook draws on its starter's, so that neither its owner nor the owner's jobs can use it up."""
        if time.monotonic() - self._swept > BURST / REQUESTS_PER_SECOND:
            self._swept = time.monotonic()
            for allowance in self._allowances.values():
                allowance.refill()
            self._allowances = {k: a for k, a in self._allowances.items() if a.connections or a.tokens < BURST}
        key = ("user", peer.uid)
        if peer.starter and peer.on_host_network:
            key = ("starter", peer.starter)
        elif (run := self._node.by_starter.get(peer.grandparent)) and not run.namespace_ready:
            key = ("starter", run.starter)  # the wrapper's child, which offers the namespace
        return self._allowances.setdefault(key, Allowance())

    async def _converse(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):  # the client has gone, or is too slow
            peer = processes.identify(connection)
            allowance = self._allowance(peer)
            if excess := allowance.admit():
                await _send(connection, refusal(excess))
                return
            try:
                try:
                    verb, *arguments = await _receive(connection, peer)
                except ValueError as error:
                    reply = refusal(f"bad request: {error}")
                else:
                    reply = await self._handle(self._node, peer, verb, arguments)
                with contextlib.suppress(OSError):  # a quick client hangs up while we are still sending
                    await _send(connection, reply)
                    if reply.after:
                        await _read(connection, 1)
                if reply.after:
                    reply.after()
            finally:
                allowance.connections -= 1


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
    """The verb and its arguments."""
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
    limit = protocol.MAX_REQUEST_BYTES if peer.starter else MAX_OUTSIDER_BYTES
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
