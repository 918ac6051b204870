"""Both ends of a call between jobs and hosts. It answers each caller with the address that the caller had."""

import socket
import threading

KINDS = {"tcp": socket.SOCK_STREAM, "udp": socket.SOCK_DGRAM}


def listen(kind, port=0, address="::"):
    """Answer from now on, and return the port."""
    server = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, KINDS[kind])
    server.bind((address, port))
    if kind == "tcp":
        server.listen(2048)
    threading.Thread(target=_streams if kind == "tcp" else _datagrams, args=(server,), daemon=True).start()
    return server.getsockname()[1]


def _streams(server):
    while True:
        client, (address, *_) = server.accept()
        with client:
            size = len(client.makefile("rb").read())
            client.sendall(_answer(address, size))


def _datagrams(server):
    while True:
        data, client = server.recvfrom(1 << 16)
        server.sendto(_answer(client[0], len(data)), client)


def _answer(address, size):
    return address.removeprefix("::ffff:").encode().ljust(size)


def call(kind, host, port, size=1, device=None, seconds=10):
    """Send so many bytes, once, and get as many back. Return the address that the other end saw, or what failed."""
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, KINDS[kind]) as client:
        client.settimeout(seconds)
        try:
            if device:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
            client.connect((host, port))
            client.sendall(bytes(size))
            if kind == "tcp":
                client.shutdown(socket.SHUT_WR)
            answer = client.makefile("rb").read() if kind == "tcp" else client.recv(1 << 16)
        except OSError as error:
            return type(error).__name__
    return answer.decode().strip() if len(answer) >= size else f"only {len(answer)} bytes"
