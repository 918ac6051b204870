"""Asking the running daemon how it is."""

import json
from typing import Any

from .errors import Error
from .hooks import client, protocol

_TIMEOUT_SECONDS = 30


def fetch(remedy: str = "run condor_docker_net doctor") -> dict[str, Any]:
    """The daemon's version, problems, warnings and jobs."""
    try:
        reply = client.ask(b"status", timeout=_TIMEOUT_SECONDS)
    except client.Unreachable as error:
        raise Error(f"{error}; {remedy}") from None
    if reply.word != protocol.OK:
        raise Error(reply.text)
    report: dict[str, Any] = json.loads(reply.arguments[0])
    return report
