"""Relays between a job's loopback and the node's: for the resolver, chirp, and the ports that the admin lists."""

import asyncio
import contextlib
import socket
from collections.abc import Coroutine
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from . import namespaces

MAX_STREAMS = 128
MAX_DATAGRAM_CLIENTS = 64
IP_FREEBIND = 15
_CHUNK = 1 << 16

Address = tuple[str, int]


def _socket(host: str, kind: socket.SocketKind) -> socket.socket:
    made = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, kind)
    made.setblocking(False)
    return made


def listen(address: Address, kind: socket.SocketKind, namespace: Path | None) -> socket.socket:
    with namespaces.inside(namespace):
        listener = _socket(address[0], kind)
    try:
        listener.setsockopt(socket.SOL_IP, IP_FREEBIND, 1)  # Docker may not have brought loopback up yet
        if kind == socket.SOCK_STREAM:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        if kind == socket.SOCK_STREAM:
            listener.listen(MAX_STREAMS)
    except OSError:
        listener.close()
        raise
    return listener


class Relays:
    """One job's relays. Each job has its own limits, and each chunk yields to the event loop, so none starves."""

    def __init__(self) -> None:
        self.used_ports: set[int] = set()
        self.loopback_listeners = 0  # for TCP; these are the ones inside the job's namespace
        self._tasks: set[asyncio.Task[None]] = set()
        self._streams: set[socket.socket] = set()
        self._clients: dict[tuple[Address, Any], tuple[socket.socket, asyncio.Task[None]]] = {}

    def serve(self, listener: socket.socket, target: Address) -> None:
        """Relay all that arrives at `listener` to `target` in the node's namespace. We close the listener later."""
        stream = listener.type == socket.SOCK_STREAM
        self.loopback_listeners += stream and ip_address(target[0]).is_loopback
        self._start(self._accept(listener, target) if stream else self._forward(listener, target), listener)

    async def close(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
        self._clients.clear()
        self.loopback_listeners = 0

    def _start(self, work: Coroutine[Any, Any, None], owned: socket.socket) -> asyncio.Task[None]:
        def done(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            self._streams.discard(owned)
            owned.close()

        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(done)
        return task

    async def _accept(self, listener: socket.socket, target: Address) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                client, _ = await loop.sock_accept(listener)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            if len(self._streams) >= MAX_STREAMS:
                client.close()
            else:
                self._streams.add(client)
                self._start(self._splice(client, target), client)
            await asyncio.sleep(0)

    async def _splice(self, client: socket.socket, target: Address) -> None:
        with contextlib.suppress(OSError), _socket(target[0], socket.SOCK_STREAM) as server:
            async with asyncio.timeout(10):
                await asyncio.get_running_loop().sock_connect(server, target)
            self.used_ports.add(target[1])
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            async with asyncio.TaskGroup() as both:
                both.create_task(_pump(client, server))
                both.create_task(_pump(server, client))

    async def _forward(self, listener: socket.socket, target: Address) -> None:
        loop = asyncio.get_running_loop()
        while True:
            with contextlib.suppress(OSError):
                data, client = await loop.sock_recvfrom(listener, _CHUNK)
                self._upstream(listener, client, target).send(data)
                self.used_ports.add(target[1])
            await asyncio.sleep(0)

    def _upstream(self, listener: socket.socket, client: Any, target: Address) -> socket.socket:
        """Return a UDP client's own socket to the target, which identifies its answers. Evict the idlest if full."""
        entry = self._clients.pop((target, client), None)
        if not entry:
            if len(self._clients) >= MAX_DATAGRAM_CLIENTS:
                self._clients.pop(next(iter(self._clients)))[1].cancel()
            upstream = _socket(target[0], socket.SOCK_DGRAM)
            upstream.connect(target)
            entry = upstream, self._start(_answer(upstream, listener, client), upstream)
        self._clients[target, client] = entry
        return entry[0]


async def _pump(source: socket.socket, sink: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    ending = socket.SHUT_RDWR  # after an error, wake the other direction as well
    with contextlib.suppress(OSError):
        while data := await loop.sock_recv(source, _CHUNK):
            await loop.sock_sendall(sink, data)
            await asyncio.sleep(0)
        ending = socket.SHUT_WR
    with contextlib.suppress(OSError):
        sink.shutdown(ending)


async def _answer(upstream: socket.socket, listener: socket.socket, client: Any) -> None:
    loop = asyncio.get_running_loop()
    while True:
        with contextlib.suppress(OSError):
            listener.sendto(await loop.sock_recv(upstream, _CHUNK), client)
        await asyncio.sleep(0)
