"""Asking the daemon."""

import _socket
import posix
import time

from . import protocol

WHILE_HOOKS_RUN = 24 * 3600  # a timeout; the admin's hooks and plugins have their own
_INT_BYTES = 4
_MAX_DESCRIPTORS = 2
_RETRY_SECONDS = 0.2


class Unreachable(Exception):
    """The daemon did not answer in time."""


class Reply:
    """The daemon's answer. The connection stays open for as long as this object lives."""

    def __init__(self, fields: list[bytes], descriptors: list[int], connection: _socket.socket) -> None:
        self.word, *self.arguments = fields
        self.descriptors = descriptors
        self.connection = connection

    @property
    def text(self) -> str:
        return b" ".join(self.arguments).decode(errors="replace")


def ask(verb: bytes, *arguments: bytes, patience: float = 0, timeout: float = 60) -> Reply:
    """Send one request, and repeat it for `patience` seconds while the daemon is away.

    Every verb is safe to repeat. `timeout` bounds the wait for a daemon that is there but silent.
    """
    request = protocol.encode(protocol.VERSION, verb, *arguments)
    deadline = time.monotonic() + patience
    while True:
        connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        try:
            connection.settimeout(timeout)
            connection.connect(protocol.SOCKET)
            return _exchange(connection, request)
        except OSError as error:
            connection.close()
            if time.monotonic() >= deadline:
                cause = error.strerror or str(error)
                raise Unreachable(f"the condor_docker_net daemon does not answer ({cause})") from None
        time.sleep(_RETRY_SECONDS)


def _exchange(connection: _socket.socket, request: bytes) -> Reply:
    try:  # noqa: SIM105 - contextlib would cost every job its import
        connection.sendall(request, _socket.MSG_NOSIGNAL)
    except (BrokenPipeError, ConnectionResetError):
        pass  # a refusal is sent without reading the request, and is waiting for us
    data = bytearray()
    descriptors: list[int] = []
    room = _socket.CMSG_SPACE(_MAX_DESCRIPTORS * _INT_BYTES)
    while len(data) < protocol.HEADER_BYTES + protocol.body_length(bytes(data[: protocol.HEADER_BYTES])):
        chunk, control, _, _ = connection.recvmsg(1 << 16, room, _socket.MSG_CMSG_CLOEXEC)
        for _, _, packed in control:
            descriptors += memoryview(packed).cast("i")
        if not chunk:
            for descriptor in descriptors:
                posix.close(descriptor)
            raise ConnectionResetError("it hung up")
        data += chunk
    return Reply(protocol.decode(bytes(data[protocol.HEADER_BYTES :])), descriptors, connection)
