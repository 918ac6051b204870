"""Delayed chirp updates: the starter keeps them, and sends them along with its next update to the shadow."""

import asyncio
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import ip_address

from ..errors import Error
from . import ads
from .attributes import Value


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    cookie: str


def parse_config(text: bytes) -> Endpoint:
    """The content of .chirp.config. It is the user's file: check whose listener it names before connecting."""
    match = re.fullmatch(rb"([0-9a-fA-F.:]{2,45}) ([0-9]{1,5}) ([0-9A-Za-z]{1,128})\s*", text)
    try:
        if match:
            return Endpoint(str(ip_address(match[1].decode())), int(match[2]), match[3].decode())
    except ValueError:
        pass
    raise Error("its chirp configuration is malformed")


@lru_cache(maxsize=256, typed=True)  # most lines are the same for every job and every sample
def update_line(name: str, value: Value) -> bytes:
    word = ads.expression(value).replace("\\", "\\\\").replace(" ", "\\ ")
    return f"set_job_attr_delayed {name} {word}\n".encode()


async def send(endpoint: Endpoint, values: Mapping[str, Value]) -> list[str]:
    """Return the names that the starter refused.

    There is no timeout, on purpose. A busy starter reads late, and a sample that we had given up on could
    then overwrite the final totals. The wait ends when the starter does.
    """
    loop = asyncio.get_running_loop()
    lines = [f"cookie {endpoint.cookie}\n".encode(), *(update_line(name, value) for name, value in values.items())]
    with socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET) as connection:
        connection.setblocking(False)
        await loop.sock_connect(connection, (endpoint.host, endpoint.port))
        await loop.sock_sendall(connection, b"".join(lines))
        received = b""
        while missing := max(len(lines) - received.count(b"\n"), 0):
            # The starter answers line by line, with a digit or more. Wake us only when all could be there.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 2 * missing - 1)
            if not (chunk := await loop.sock_recv(connection, 4096)):
                break
            received += chunk
    answers = received.split(b"\n")[:-1]
    if len(answers) != len(lines) or answers[0].strip() != b"0":
        raise ConnectionError("the starter ended the chirp session")
    return [name for name, answer in zip(values, answers[1:], strict=True) if answer.strip() != b"0"]
