"""Asking the running daemon, for the commands."""

import json
import os
from typing import Any

from .errors import Error
from .hooks import client, protocol

_TIMEOUT_SECONDS = 30
_DOCTOR = "run condor_docker_net doctor"


def ask(*words: str, remedy: str = _DOCTOR) -> client.Reply:
    try:
        reply = client.ask(*map(os.fsencode, words), timeout=_TIMEOUT_SECONDS)
    except client.Unreachable as error:
        raise Error(f"{error}; {remedy}") from None
    if reply.word not in (protocol.OK, protocol.PASS, protocol.HELPER):
        raise Error(reply.text)
    return reply


def fetch(remedy: str = _DOCTOR) -> dict[str, Any]:
    """The daemon's version, problems, warnings and jobs."""
    report: dict[str, Any] = json.loads(ask("status", remedy=remedy).arguments[0])
    return report
