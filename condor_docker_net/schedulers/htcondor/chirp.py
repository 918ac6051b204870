"""Finds a starter's chirp port, and sends it a run's attributes."""

import asyncio
import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from ipaddress import ip_address

from ...attributes import Value
from ...errors import Error
from ...settings import ads
from .hooks import delayed_updates


@dataclass(frozen=True)
class Endpoint:
    host: str
    port: int
    cookie: str


def parse_config(text: bytes) -> Endpoint:
    """Parse .chirp.config. The user can write that file, so check who owns the listener before connecting."""
    match = re.fullmatch(rb"([0-9a-fA-F.:]{2,45}) ([0-9]{1,5}) ([0-9A-Za-z]{1,128})\s*", text)
    if match:
        with contextlib.suppress(ValueError):
            return Endpoint(str(ip_address(match[1].decode())), int(match[2]), match[3].decode())
    raise Error("its chirp configuration is malformed")


async def send(endpoint: Endpoint, values: Mapping[str, Value], notes: Sequence[str] = ()) -> list[str]:
    """Send the attributes, and lines for the job's log, to the starter. Return the names that it refused.

    There is no timeout, on purpose. A busy starter reads late, and a sample that we had given up on could
    then overwrite the final totals. The wait ends when the starter does.
    """
    texts = {name: ads.expression(value) for name, value in values.items()}
    return await asyncio.to_thread(
        delayed_updates.send, endpoint.host, endpoint.port, endpoint.cookie, texts, None, notes
    )
