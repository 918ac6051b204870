"""Proxies a job's connection to dockerd with the client's rights, marking new containers and networks as the job's."""

import contextlib
import json
import re
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

from ..wire import client, protocol

_MAX_HEAD_BYTES = 1 << 20
_MAX_JSON_BYTES = 16 << 20
_CHUNK = 1 << 16
_PATIENCE_SECONDS = 30
_SEVERAL_NETWORKS_SINCE = 44  # API 1.44, Docker 25
_POST = re.compile(rb"POST (?:/v1\.(\d+))?(/[^? ]*)(.*)", re.DOTALL)
_DEFAULT = ("", "default", "bridge")


class Refusal(Exception):
    """A refused request. The text goes to the client in the form of an error from dockerd."""


def amend_container(config: dict[str, Any], run_id: str, cgroup_parent: str, linked: bool) -> None:
    _part(config, "Labels")[protocol.RUN_LABEL] = run_id
    host = _part(config, "HostConfig")
    host["CgroupParent"] = cgroup_parent
    if not linked:
        return
    endpoints = _endpoints(config)
    for name in _DEFAULT:
        endpoints.pop(name, None)
    if (mode := host.get("NetworkMode") or "") in _DEFAULT:
        host["NetworkMode"] = protocol.DOCKER_NETWORK
    elif not endpoints:
        endpoints[mode] = {}
    ports = {
        f"{inner.partition('/')[2] or 'tcp'}:{binding['HostPort'].partition('-')[0]}:{inner.partition('/')[0]}"
        for inner, bindings in (host.get("PortBindings") or {}).items()
        for binding in bindings or ()
        if binding.get("HostPort") not in (None, "", "0")
    }
    options = {protocol.RUN_LABEL: run_id, protocol.GUEST_OPTION: " ".join(sorted(ports))}
    endpoints[protocol.DOCKER_NETWORK] = {"DriverOpts": options}


def mark_container(config: dict[str, Any], group: str = "", init: str = "") -> None:
    """Give a container the group by which the scheduler finds the job's processes.

    The scheduler may see the first process before it has that group, and never look again. Under an init, the
    container's command is a second process.
    """
    host = _part(config, "HostConfig")
    if group:
        host["GroupAdd"] = [*(host.get("GroupAdd") or ()), group]
    if init and host.get("Init") is None:
        host["Init"] = True


def networks_of(config: dict[str, Any]) -> list[str]:
    names = [_part(config, "HostConfig").get("NetworkMode") or "", *_endpoints(config)]
    return sorted({"default" if name in _DEFAULT else name for name in names})


def amend_network(config: dict[str, Any], run_id: str, closed: bool) -> None:
    """Label a new network as the job's. If `closed`, make a bridge internal, so that it exits through the job."""
    labels = _part(config, "Labels")
    labels[protocol.RUN_LABEL] = run_id
    if closed and config.get("Driver") in (None, "", "bridge"):
        labels[protocol.REACH_LABEL] = "sealed" if config.get("Internal") else "open"
        config["Internal"] = True
        _part(config, "Options")["com.docker.network.bridge.inhibit_ipv4"] = "true"


def _endpoints(config: dict[str, Any]) -> dict[str, Any]:
    return _part(_part(config, "NetworkingConfig"), "EndpointsConfig")


def _part(config: dict[str, Any], name: str) -> dict[str, Any]:
    part: dict[str, Any] = config.get(name) or {}
    config[name] = part
    return part


def _ask(verb: bytes, *arguments: bytes) -> list[str]:
    """Ask the daemon, retrying while it is busy. Return the reply's arguments: none if the client is in no job."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            reply = client.ask(verb, *arguments, patience=_PATIENCE_SECONDS)
        except client.Unreachable as error:
            raise Refusal(error) from None
        if reply.word != protocol.REFUSED:
            return [argument.decode() for argument in reply.arguments]
        if not reply.text.startswith("too many") or time.monotonic() > deadline:
            raise Refusal(reply.text)
        time.sleep(0.2)


def _amended(path: bytes, body: bytes) -> tuple[bytes, bool]:
    """Return the amended body of a create request, and whether it names several networks."""
    try:
        config = json.loads(body)
        if path == b"/networks/create":
            if answer := _ask(b"network-create"):
                amend_network(config, answer[0], bool(answer[1]))
            return json.dumps(config).encode(), False
        if answer := _ask(b"container-create", *map(str.encode, networks_of(config))):
            amend_container(config, answer[0], answer[1], bool(answer[2]))
            mark_container(config, *answer[3:5])
        return json.dumps(config).encode(), len(networks_of(config)) > 1
    except (ValueError, TypeError, AttributeError) as error:
        raise Refusal(f"cannot read the request: {error}") from None


class Proxy:
    def __init__(self, near: socket.socket, far: socket.socket) -> None:
        self._near, self._far = near, far
        self._requests = near.makefile("rb")
        self._answered = threading.Event()
        self._first_answer = b""

    def answers(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._far.recv(_CHUNK):
                if not self._answered.is_set():
                    self._first_answer = data
                    self._answered.set()
                self._near.sendall(data)

    def requests(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            try:
                while self._request():
                    pass
            except Refusal as refusal:
                refuse(self._near, str(refusal))
        with contextlib.suppress(OSError):
            self._far.shutdown(socket.SHUT_WR)

    def _request(self) -> bool:
        lines = []
        while (line := self._requests.readline(_MAX_HEAD_BYTES)).strip():
            lines.append(line)
        if not lines:
            return False
        headers = {name.lower(): value.strip() for name, _, value in (line.partition(b":") for line in lines[1:])}
        post = _POST.fullmatch(lines[0])
        path = unquote_to_bytes(post[2]) if post else b""
        if post and path in (b"/containers/create", b"/networks/create"):
            body, several = _amended(path, self._whole_body(headers))
            if several and post[1] and int(post[1]) < _SEVERAL_NETWORKS_SINCE:
                lines[0] = b"POST /v1.%d%s%s" % (_SEVERAL_NETWORKS_SINCE, post[2], post[3])
            kept = [line for line in lines if not line.lower().startswith((b"content-length:", b"transfer-encoding:"))]
            self._far.sendall(b"".join(kept) + b"Content-Length: %d\r\n\r\n" % len(body) + body)
            return True
        if start := re.fullmatch(rb"/containers/([^\0]+)/start", path):
            _ask(b"container-start", start[1])
        elif path in (b"/build", b"/grpc", b"/images/create"):
            _ask(b"docker-work")
        self._answered.clear()
        self._far.sendall(b"".join(lines) + b"\r\n")
        for framing, data in self._body(headers):
            self._far.sendall(framing + data)
        if b"upgrade" in headers or re.fullmatch(rb"/containers/.+/attach|/exec/.+/start", path):
            self._answered.wait()
            if re.match(rb"HTTP/1\.. (101|200[^\0]*vnd\.docker\.\w+-stream)", self._first_answer):
                while data := self._requests.read1(_CHUNK):  # no longer HTTP, but the container's input
                    self._far.sendall(data)
                return False
        return True

    def _body(self, headers: dict[bytes, bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Yield a request's body in pieces, as pairs of chunk framing and data."""
        if headers.get(b"transfer-encoding", b"").lower() != b"chunked":
            yield from self._exactly(int(headers.get(b"content-length", 0)))
            return
        while True:
            line = self._requests.readline(_CHUNK)
            yield line, b""
            yield from self._exactly(size := int(line.partition(b";")[0], 16))
            yield self._requests.readline(_CHUNK), b""
            if not size:
                return

    def _exactly(self, count: int) -> Iterator[tuple[bytes, bytes]]:
        while count > 0 and (data := self._requests.read1(min(count, _CHUNK))):
            count -= len(data)
            yield b"", data

    def _whole_body(self, headers: dict[bytes, bytes]) -> bytes:
        body = bytearray()
        for _, data in self._body(headers):
            body += data
            if len(body) > _MAX_JSON_BYTES:
                raise Refusal(f"the request is larger than {_MAX_JSON_BYTES >> 20} MiB")
        return bytes(body)


def refuse(near: socket.socket, reason: str) -> None:
    body = json.dumps({"message": f"condor_docker_net: {reason}"}).encode()
    head = b"HTTP/1.1 403 Forbidden\r\nContent-Type: application/json\r\nConnection: close\r\n"
    near.sendall(head + b"Content-Length: %d\r\n\r\n" % len(body) + body)


def main() -> int:
    if sys.stdin.buffer.read() != b"go":  # the daemon first puts us into the client's cgroups
        return 1
    near, far = socket.socket(fileno=int(sys.argv[1])), socket.socket(socket.AF_UNIX)
    near.setblocking(True)
    try:
        far.connect(protocol.DOCKER_SOCKET)
    except OSError as error:
        near.recv(_CHUNK)
        refuse(near, f"cannot connect to the Docker daemon at {protocol.DOCKER_SOCKET}: {error.strerror}")
        return 1
    proxy = Proxy(near, far)
    threading.Thread(target=proxy.requests, daemon=True).start()
    proxy.answers()
    return 0
