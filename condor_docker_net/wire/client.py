"""A blocking client for the daemon's socket."""

import contextlib
import os
import socket
import time

from ..errors import Error
from . import protocol
from .protocol import Reply

_ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(2 * 4)


class Unreachable(Exception):
    """The daemon did not answer in time."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the condor_docker_net daemon does not answer ({cause})")
        self.cause = cause


def ask(verb: bytes, *arguments: bytes, patience: float = 0, timeout: float = 60) -> Reply:
    """Send one request, and repeat it for `patience` seconds while the daemon is away.

    The daemon may thus get a request twice. `timeout` bounds the wait for a daemon that is there but silent.
    """
    request = protocol.encode(protocol.VERSION, verb, *arguments)
    deadline = time.monotonic() + patience
    while True:
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            connection.settimeout(timeout)
            connection.connect(protocol.SOCKET)
            return _exchange(connection, request)
        except OSError as error:
            connection.close()
            if time.monotonic() >= deadline:
                raise Unreachable(error.strerror or str(error)) from None
        time.sleep(0.2)


def _exchange(connection: socket.socket, request: bytes) -> Reply:
    # The daemon may refuse without reading the request, so read the reply even if sending fails.
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):
        connection.sendall(request, socket.MSG_NOSIGNAL)
    data = bytearray()
    descriptors: list[int] = []
    while len(data) < protocol.HEADER_BYTES + protocol.body_length(bytes(data[: protocol.HEADER_BYTES])):
        chunk, control, _, _ = connection.recvmsg(1 << 16, _ROOM_FOR_DESCRIPTORS, socket.MSG_CMSG_CLOEXEC)
        for _, _, packed in control:
            descriptors += memoryview(packed).cast("i")
        if not chunk:
            for descriptor in descriptors:
                os.close(descriptor)
            raise ConnectionResetError("it hung up")
        data += chunk
    word, *arguments = protocol.decode(bytes(data[protocol.HEADER_BYTES :]))
    return Reply(word, arguments, descriptors, connection=connection)


def command(*words: str, remedy: str = "run condor_docker_net doctor") -> Reply:
    """Send a request for a person. Raises an Error, with the remedy if the daemon is away, unless it is granted."""
    try:
        reply = ask(*map(os.fsencode, words), timeout=30)
    except Unreachable as error:
        raise Error(f"{error}; {remedy}") from None
    if reply.word not in (protocol.OK, protocol.PASS, protocol.HELPER):
        raise Error(reply.text)
    return reply
