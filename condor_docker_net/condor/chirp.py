"""Delayed chirp updates: the starter keeps them, and sends them along with its next update to the shadow."""

import asyncio
import re
from collections.abc import Mapping
from dataclasses import dataclass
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


def update_line(name: str, value: Value) -> bytes:
    word = ads.expression(value).replace("\\", "\\\\").replace(" ", "\\ ")
    return f"set_job_attr_delayed {name} {word}\n".encode()


async def send(endpoint: Endpoint, values: Mapping[str, Value]) -> list[str]:
    """Return the names that the starter refused.

    There is no timeout, on purpose. A busy starter reads late, and a sample that we had given up on could
    then overwrite the final totals. The wait ends when the starter does.
    """
    reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
    try:
        writer.write(f"cookie {endpoint.cookie}\n".encode())
        writer.write(b"".join(update_line(name, value) for name, value in values.items()))
        answers = [await reader.readline() for _ in range(1 + len(values))]
    finally:
        writer.close()
    if answers[0].strip() != b"0" or not answers[-1]:
        raise ConnectionError("the starter ended the chirp session")
    return [name for name, answer in zip(values, answers[1:], strict=True) if answer.strip() != b"0"]
